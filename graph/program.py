"""A recorded block: graph pieces, and between them the graph breaks where Python has to run.

Tensors are named by number. The block's inputs are 0, 1, 2 and so on.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import fx

from .spec import Spec


@dataclass(frozen=True)
class Piece:
    graph: fx.Graph
    inputs: tuple[int, ...]
    weights: tuple[int, ...]
    """Positions in the block's list of weights."""
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Break:
    site: Hashable
    """Tells the caller which of its live patches to run."""
    arguments: Hashable
    returned: Hashable
    """The outline of what came back. Later pieces hold only while it and `specs` stay the same."""
    specs: tuple[Spec, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    steps: tuple[Piece | Break, ...]
    result: Hashable
    specs: dict[int, Spec]
    """The recorded layout of each tensor that leaves a piece."""
