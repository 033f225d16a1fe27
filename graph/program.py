"""A recorded block: its subgraphs, and between them the graph breaks where Python has to run.

Tensors are named by number. The block's inputs are 0, 1, 2 and so on: its tensors, then its `torch.Size` arguments.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from torch import fx

from .sizes import Expression, Formula
from .spec import Spec


@dataclass(frozen=True)
class Subgraph:
    """The operations between two graph breaks, as an fx graph. `inputs` and `outputs` are tensor numbers."""

    graph: fx.Graph
    inputs: tuple[int, ...]
    sizes: tuple[Expression, ...]
    """The integers that the graph takes after its activations."""
    weights: tuple[int, ...]
    """The positions of the graph's weights in the block's list of weights."""
    outputs: tuple[int, ...]
    expired: frozenset[int] = frozenset()
    """The tensors that no later step needs."""


@dataclass(frozen=True)
class Break:
    """A graph break: a call of Python code between two subgraphs. `arguments` is an outline (see `tree.py`)."""

    site: Hashable
    """Identifies the patch or layer to call. The caller looks it up anew on each replay."""
    arguments: Hashable
    returned: Hashable
    """The outline of the result. Later subgraphs are valid only while it and `specs` stay the same."""
    specs: tuple[Spec, ...]
    outputs: tuple[int, ...]
    expired: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Program:
    """The steps that replay one block call, and the outline of its `result`. It is independent of any engine."""

    steps: tuple[Formula | Subgraph | Break, ...]
    """The steps in execution order. A `Formula` is a guard on the sizes."""
    result: Hashable
    specs: dict[int, Spec]
    """The recorded layout of each tensor that leaves a subgraph.

    Views that no patch or caller can write to have none. Their nodes are marked `is_borrowed`, and need no copy.
    """
    any_size: bool
