"""The tape of operations that a recorder has seen, and its partition into a program's subgraphs."""

import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from .fallback import Fallback
from .program import Break, Program, Subgraph
from .sizes import Dim, Expression, Formula, dims
from .spec import Spec
from .tree import Constant, fill


@dataclass(eq=False)
class Storage:
    """Memory shared by a tensor and its views."""

    is_owned: bool
    """Whether the block allocated the memory, and no patch has seen it."""
    writes: int = 0
    newest: "Value | None" = None
    """The value that the last write produced, which may be a view or the base tensor."""
    outdated: "list[Value]" = field(default_factory=list)
    """The views that were overwritten without a new value for their base."""
    is_external: bool = False
    """Whether the memory came from the block's caller or from a patch, who may still hold it."""
    size_decides_sharing: bool = False
    """Whether the tensor went through an operation that copies at some sizes and returns a view at others."""


@dataclass(eq=False)
class Value:
    """One version of a tensor on the tape, as in SSA form: each in-place write creates a new value."""

    number: int
    spec: Any
    """A `Spec`, or None for a called layer, which is passed among the weights."""
    storage: Storage
    writes: int
    """How often the storage had been written when this value was taken."""
    weight: tuple[int, str] | None = None
    view: "tuple[Op, int | None] | None" = None
    """For a view, the operation that took it from its first input, and its index among that operation's results."""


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
    """The operations in order. A `Formula` is a guard on the sizes."""
    escaping: list[int] = field(default_factory=list)
    """The tensors that the next graph break, or the block's caller, receives or takes a size from."""
    read_only: list[int] = field(default_factory=list)
    """The members of `escaping` that the graph break only reads."""
    graph_break: Break | None = None


def divide(sections: list[Section], result: Hashable, *, any_size: bool) -> Program:
    steps: list[Formula | Subgraph | Break] = []
    needed: set[int] = set()
    specs: dict[int, Spec] = {}
    escaping = {number for section in sections for number in section.escaping if number not in section.read_only}
    ops = [op for section in sections for op in section.ops if isinstance(op, Op)]
    values = {value.number: value for op in ops for value in (*op.reads, *_results(op))}
    seen_later = {values[number] for number in escaping & values.keys()}
    for section in reversed(sections):
        if section.graph_break:
            steps.append(replace(section.graph_break, expired=frozenset(section.escaping) - needed))
        needed.update(section.escaping)
        seen_later.update(values[number] for number in section.read_only if number in values)
        made = {value.number: value for op in section.ops if isinstance(op, Op) for value in _results(op)}
        conditions = [op for op in section.ops if isinstance(op, Formula)]
        early = [condition for condition in conditions if not _reads(condition, made)]
        if outputs := [value for number, value in made.items() if number in needed]:
            borrowed = [value for value in outputs if value.number not in escaping and _may_stay_a_view(value, section)]
            _require_separate(section, outputs, escaping, seen_later)
            subgraph = _SubgraphBuilder(made).build(section.ops, outputs, borrowed)
            steps.append(replace(subgraph, expired=frozenset(subgraph.inputs) - needed))
            seen_later.update(values[number] for number in subgraph.inputs)
            needed.update(subgraph.inputs, (dim.number for size in subgraph.sizes for dim in dims(size)))
            specs.update((value.number, value.spec) for value in outputs if value not in borrowed)
        elif len(early) < len(conditions):
            raise Fallback("the block computes a tensor only to look at its size")
        steps += reversed(early)
        needed.update(dim.number for condition in early for dim in dims(condition))
    return Program(tuple(reversed(steps)), result, specs, any_size)


def _results(op: Op) -> list[Value]:
    return op.result if isinstance(op.result, list) else [op.result]


def _require_separate(section: Section, outputs: list[Value], escaping: set[int], seen_later: set[Value]) -> None:
    """Raises `Fallback` if an escaping output aliases a tensor that outlives the subgraph, as a replay copies views."""
    ops = [op for op in section.ops if isinstance(op, Op)]
    made = {value for op in ops for value in _results(op)}
    reads = {value for op in ops for value in op.reads} - made
    others = [
        *outputs,
        *(value for value in reads if value.storage.is_external),
        *(value for value in seen_later if not value.storage.is_external),
    ]
    if any(overlap(v, other) for v in outputs if v.number in escaping for other in others if other is not v):
        raise Fallback("the block hands out views that share memory, which a replay would separate")


def _may_stay_a_view(value: Value, section: Section) -> bool:
    """Returns whether `value` is an unmutated view of a subgraph's input or of a linear layer's result.

    Any other base may be a copy that a pass removes.
    """
    if not value.view or value.storage.writes:
        return False
    while value.view:
        value = value.view[0].reads[0]
    makers = [op.function for op in section.ops if isinstance(op, Op) and value in _results(op)]
    return makers in ([], [torch.nn.functional.linear])


def overlap(first: Value, second: Value) -> bool:
    """Returns whether two values may alias. Different parts of one split do not, nor do values across a write."""
    if (first.storage, first.writes) != (second.storage, second.writes):
        return False
    parts = dict(_view_chain(first))
    return all(parts.get(split, part) == part for split, part in _view_chain(second))


def _view_chain(value: Value) -> Iterator[tuple[Hashable, int | None]]:
    """Yields (split, part) for each view between `value` and its base. `x[:, :n]` and `x[:, n:]` form one split."""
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
    """Applies `function` to sizes, under a name that no pass mistakes for a tensor operation."""
    return function(*operands)


def call_layer(layer: Any, form: Constant, *inputs: Any) -> list[torch.Tensor]:
    """Calls `layer` on the arguments that `form` outlines.

    If `form` names a function, calls it with the layer first.
    """
    args, kwargs, *function = fill(form.value, inputs)
    return [function[0].value(layer, *args, **kwargs) if function else layer._call_impl(*args, **kwargs)]


class _SubgraphBuilder:
    def __init__(self, made: dict[int, Value]) -> None:
        self._made, self._graph = made, fx.Graph()
        self._nodes: dict[int, fx.Node] = {}
        self._sizes: dict[Expression, fx.Node] = {}

    def build(self, ops: list[Op | Formula], outputs: list[Value], borrowed: list[Value]) -> Subgraph:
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
        return Subgraph(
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
        """Returns the node for a size: a placeholder for an integer known before the subgraph, else a computation."""
        if not isinstance(size, (Dim, Formula)):
            return size
        if size not in self._sizes:
            is_quotient = isinstance(size, Formula) and size.function is operator.truediv
            if not (is_quotient or _reads(size, self._made)):
                with self._graph.inserting_before(self._after_sizes):
                    node = self._graph.placeholder(f"size{len(self._sizes)}")
            elif isinstance(size, Dim):
                node = self._graph.call_function(torch.Tensor.size, (self._nodes[size.number], size.axis))
            else:
                arguments: Any = (size.function, *map(self._size, size.operands))
                node = self._graph.call_function(compute_size, arguments)
            self._sizes[size] = node
        return self._sizes[size]
