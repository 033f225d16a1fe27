"""A recorded block: graph pieces, and between them the graph breaks where Python has to run.

Tensors are named by number. The block's inputs are 0, 1, 2 and so on: its tensors, then its `torch.Size` arguments.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import fx

from .sizes import Expression, Formula
from .spec import Spec


@dataclass(frozen=True)
class Piece:
    graph: fx.Graph
    inputs: tuple[int, ...]
    sizes: tuple[Expression, ...]
    """The integers that the graph takes after its activations."""
    weights: tuple[int, ...]
    """Positions in the block's list of weights."""
    outputs: tuple[int, ...]
    expired: frozenset[int] = frozenset()
    """The tensors that no later step needs."""


@dataclass(frozen=True)
class Break:
    site: Hashable
    """Tells the caller which of its live patches to run."""
    arguments: Hashable
    returned: Hashable
    """The outline of what came back. Later pieces hold only while it and `specs` stay the same."""
    specs: tuple[Spec, ...]
    outputs: tuple[int, ...]
    expired: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Program:
    steps: tuple[Formula | Piece | Break, ...]
    """A formula is a condition on the sizes."""
    result: Hashable
    specs: dict[int, Spec]
    """The recorded layout of each tensor that leaves a piece.

    Views that no patch or caller can write to have none. Their nodes are marked `is_borrowed`, and need no copy.
    """
    any_size: bool
