"""The list of calls that a recorder has seen, and its division into a program."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from .fallback import Fallback
from .program import Break, Piece, Program
from .spec import Spec


@dataclass(eq=False)
class Storage:
    """Memory shared by a tensor and its views."""

    piece: int | None
    """The piece that allocated it, or None if it came from outside."""
    writes: int = 0


@dataclass(eq=False)
class Value:
    number: int
    spec: Spec
    storage: Storage
    writes: int
    """How often the storage had been written when this value was taken."""
    weight: tuple[int, str] | None = None


@dataclass
class Op:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[Value]
    result: Value | list[Value]
    patch: str | None


@dataclass
class Section:
    """The calls between two graph breaks."""

    ops: list[Op] = field(default_factory=list)
    handed_on: list[Value] = field(default_factory=list)
    """The tensors that the next graph break, or the block's caller, receives."""
    graph_break: Break | None = None


def divide(sections: list[Section], result: Hashable) -> Program:
    steps: list[Piece | Break] = []
    needed: dict[int, Value] = {}
    for section in reversed(sections):
        if section.graph_break:
            steps.append(section.graph_break)
        needed.update((value.number, value) for value in section.handed_on)
        made = [value for op in section.ops for value in _results(op)]
        outputs = [value for value in made if value.number in needed]
        if outputs:
            own = set(made)
            reads = list(dict.fromkeys(value for op in section.ops for value in op.reads if value not in own))
            steps.append(_piece(section.ops, reads, outputs))
            needed.update((value.number, value) for value in reads)
    return Program(tuple(reversed(steps)), result, {number: value.spec for number, value in needed.items()})


def _results(op: Op) -> list[Value]:
    return op.result if isinstance(op.result, list) else [op.result]


def _piece(ops: list[Op], reads: list[Value], outputs: list[Value]) -> Piece:
    storages = {value.storage for value in outputs}
    if len(storages) < len(outputs) or any(value.storage in storages for value in reads):
        raise Fallback("the block hands out views that share memory, which a replay would separate")

    graph = fx.Graph()
    nodes: dict[Value, fx.Node] = {}

    def name(value: Value, node: fx.Node) -> None:
        node.meta["spec"] = value.spec
        nodes[value] = node

    activations = [value for value in reads if not value.weight]
    weights = [(value, *value.weight) for value in reads if value.weight]
    for value in activations:
        name(value, graph.placeholder(f"x{value.number}"))
    for value, _, label in weights:
        name(value, graph.placeholder(f"w{value.number}"))
        nodes[value].meta["weight"] = label

    for op in ops:
        args, kwargs = fx.node.map_aggregate((op.args, op.kwargs), lambda a: nodes[a] if isinstance(a, Value) else a)
        node = graph.call_function(op.function, tuple(args), dict(kwargs))
        if op.patch:
            node.meta["patch"] = op.patch
        if isinstance(op.result, list):
            for index, value in enumerate(op.result):
                name(value, graph.call_function(operator.getitem, (node, index)))
        else:
            name(op.result, node)
    graph.output(tuple(nodes[value] for value in outputs))
    return Piece(
        graph,
        tuple(value.number for value in activations),
        tuple(position for _, position, _ in weights),
        tuple(value.number for value in outputs),
    )
