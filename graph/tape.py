"""The list of calls that a recorder has seen, and its division into a program."""

import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from .fallback import Fallback
from .program import Break, Piece, Program
from .sizes import Dim, Expression, Formula, dims
from .spec import Spec
from .tree import Constant, fill


@dataclass(eq=False)
class Storage:
    """Memory shared by a tensor and its views."""

    is_owned: bool
    """Whether the block allocated it, and no patch has seen it."""
    writes: int = 0
    newest: "Value | None" = None
    """What the last write left, in a view or in the whole."""
    outdated: "list[Value]" = field(default_factory=list)
    """The views that were overwritten without a new value for the whole."""
    is_external: bool = False
    """Whether it came from the block's caller or from a patch, who may still hold it."""
    size_decides_sharing: bool = False
    """Whether it went through an operation that copies at some sizes and gives a view at others."""


@dataclass(eq=False)
class Value:
    number: int
    spec: Any
    """A `Spec`, or None for a live layer, which stands among the weights."""
    storage: Storage
    writes: int
    """How often the storage had been written when this value was taken."""
    weight: tuple[int, str] | None = None
    view: "tuple[Op, int | None] | None" = None
    """The call that took it from the first tensor that it read, and which of that call's results it is."""


@dataclass(eq=False)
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

    ops: list[Op | Formula] = field(default_factory=list)
    """A formula is a condition on the sizes."""
    handed_on: list[int] = field(default_factory=list)
    """The tensors that the next graph break, or the block's caller, receives or takes a size from."""
    lent: list[int] = field(default_factory=list)
    """Those of them that the graph break only reads."""
    graph_break: Break | None = None


def divide(sections: list[Section], result: Hashable, *, any_size: bool) -> Program:
    steps: list[Formula | Piece | Break] = []
    needed: set[int] = set()
    specs: dict[int, Spec] = {}
    handed_on = {number for section in sections for number in section.handed_on if number not in section.lent}
    ops = [op for section in sections for op in section.ops if isinstance(op, Op)]
    values = {value.number: value for op in ops for value in (*op.reads, *_results(op))}
    seen_later = {values[number] for number in handed_on & values.keys()}
    for section in reversed(sections):
        if section.graph_break:
            steps.append(replace(section.graph_break, expired=frozenset(section.handed_on) - needed))
        needed.update(section.handed_on)
        seen_later.update(values[number] for number in section.lent if number in values)
        made = {value.number: value for op in section.ops if isinstance(op, Op) for value in _results(op)}
        conditions = [op for op in section.ops if isinstance(op, Formula)]
        early = [condition for condition in conditions if not _reads(condition, made)]
        if outputs := [value for number, value in made.items() if number in needed]:
            borrowed = [
                value for value in outputs if value.number not in handed_on and _may_stay_a_view(value, section)
            ]
            _require_separate(section, outputs, handed_on, seen_later)
            piece = _PieceBuilder(made).build(section.ops, outputs, borrowed)
            steps.append(replace(piece, expired=frozenset(piece.inputs) - needed))
            seen_later.update(values[number] for number in piece.inputs)
            needed.update(piece.inputs, (dim.number for size in piece.sizes for dim in dims(size)))
            specs.update((value.number, value.spec) for value in outputs if value not in borrowed)
        elif len(early) < len(conditions):
            raise Fallback("the block computes a tensor only to look at its size")
        steps += reversed(early)
        needed.update(dim.number for condition in early for dim in dims(condition))
    return Program(tuple(reversed(steps)), result, specs, any_size)


def _results(op: Op) -> list[Value]:
    return op.result if isinstance(op.result, list) else [op.result]


def _require_separate(section: Section, outputs: list[Value], handed_on: set[int], seen_later: set[Value]) -> None:
    """A replay hands out a copy in place of a view, so nothing that outlives the piece may share that view's memory."""
    ops = [op for op in section.ops if isinstance(op, Op)]
    made = {value for op in ops for value in _results(op)}
    reads = {value for op in ops for value in op.reads} - made
    others = [
        *outputs,
        *(value for value in reads if value.storage.is_external),
        *(value for value in seen_later if not value.storage.is_external),
    ]
    if any(overlap(v, other) for v in outputs if v.number in handed_on for other in others if other is not v):
        raise Fallback("the block hands out views that share memory, which a replay would separate")


def _may_stay_a_view(value: Value, section: Section) -> bool:
    """A view of a piece's input or of a linear layer's result. Any other source may be a copy that a pass removes."""
    if not value.view or value.storage.writes:
        return False
    while value.view:
        value = value.view[0].reads[0]
    makers = [op.function for op in section.ops if isinstance(op, Op) and value in _results(op)]
    return makers in ([], [torch.nn.functional.linear])


def overlap(first: Value, second: Value) -> bool:
    """Views that go back to different parts of one split do not. Nor do values from before and after a write."""
    if (first.storage, first.writes) != (second.storage, second.writes):
        return False
    parts = dict(_views_behind(first))
    return all(parts.get(split, part) == part for split, part in _views_behind(second))


def _views_behind(value: Value) -> Iterator[tuple[Hashable, int | None]]:
    """Each split, and the part that was taken. `x[:, :n]` and `x[:, n:]` are the parts of one."""
    while value.view:
        op, part = value.view
        value = op.reads[0]
        index = op.args[1] if op.function is torch.Tensor.__getitem__ else None
        *before, last = index if index and type(index) is tuple else [index]
        cut = last if type(last) is slice else slice(None)
        if (
            cut.step is None
            and (cut.start is None) != (cut.stop is None)
            and all(each == slice(None) for each in before)
        ):
            yield (value, len(before), cut.stop if cut.start is None else cut.start), cut.start is None
        else:
            yield op, part


def _reads(expression: Expression, made: dict[int, Value]) -> bool:
    return any(dim.number in made for dim in dims(expression))


def compute_size(function: Callable[..., Any], *operands: Any) -> Any:
    """Arithmetic on sizes, under a name that no pass mistakes for a tensor operation."""
    return function(*operands)


def call_layer(layer: Any, form: Constant, *inputs: Any) -> list[torch.Tensor]:
    """`form` outlines the arguments. It may also name a function, which is then called with the layer before them."""
    args, kwargs, *function = fill(form.value, inputs)
    return [function[0].value(layer, *args, **kwargs) if function else layer._call_impl(*args, **kwargs)]


class _PieceBuilder:
    def __init__(self, made: dict[int, Value]) -> None:
        self._made, self._graph = made, fx.Graph()
        self._nodes: dict[int, fx.Node] = {}
        self._sizes: dict[Expression, fx.Node] = {}

    def build(self, ops: list[Op | Formula], outputs: list[Value], borrowed: list[Value]) -> Piece:
        calls = [op for op in ops if isinstance(op, Op)]
        reads = list(dict.fromkeys(value for op in calls for value in op.reads if value.number not in self._made))
        activations = [value for value in reads if not value.weight]
        for value in activations:
            self._name(value, self._graph.placeholder(f"x{value.number}"))
        self._after_sizes = self._graph.placeholder("after_sizes")
        weights = [(value, *value.weight) for value in reads if value.weight]
        for value, _, label in weights:
            self._name(value, self._graph.placeholder(f"w{value.number}")).meta["weight"] = label
        for op in ops:
            if isinstance(op, Op):
                self._call(op)
            elif _reads(op, self._made):
                self._size(op)
        for value in borrowed:
            self._nodes[value.number].meta["is_borrowed"] = True
        self._graph.output(tuple(self._nodes[value.number] for value in outputs))
        self._graph.erase_node(self._after_sizes)
        return Piece(
            self._graph,
            tuple(value.number for value in activations),
            tuple(size for size, node in self._sizes.items() if node.op == "placeholder"),
            tuple(position for _, position, _ in weights),
            tuple(value.number for value in outputs),
        )

    def _name(self, value: Value, node: fx.Node) -> fx.Node:
        if value.spec:
            node.meta["spec"] = value.spec
        self._nodes[value.number] = node
        return node

    def _call(self, op: Op) -> None:
        args, kwargs = fx.node.map_aggregate(
            (op.args, op.kwargs), lambda a: self._nodes[a.number] if isinstance(a, Value) else self._size(a)
        )
        node = self._graph.call_function(op.function, tuple(args), dict(kwargs))
        if op.patch:
            node.meta["patch"] = op.patch
        if isinstance(op.result, list):
            node.meta["parts"] = len(op.result)
            for index, value in enumerate(op.result):
                self._name(value, self._graph.call_function(operator.getitem, (node, index)))
        else:
            self._name(op.result, node)

    def _size(self, size: Any) -> Any:
        """A size that is known before the piece runs is one of its inputs. Any other is computed in it."""
        if not isinstance(size, (Dim, Formula)):
            return size
        if size not in self._sizes:
            if not _reads(size, self._made):
                with self._graph.inserting_before(self._after_sizes):
                    node = self._graph.placeholder(f"size{len(self._sizes)}")
            elif isinstance(size, Dim):
                node = self._graph.call_function(torch.Tensor.size, (self._nodes[size.number], size.axis))
            else:
                arguments: Any = (size.function, *map(self._size, size.operands))
                node = self._graph.call_function(compute_size, arguments)
            self._sizes[size] = node
        return self._sizes[size]
