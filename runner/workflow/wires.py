"""Resolves an input's real source through reroutes, primitives, bypassed nodes and subgraph boundaries."""

from typing import NamedTuple

from .canvas import BYPASSED, MUTED, SUBGRAPH_INPUTS, Graph, Link, Node, Socket
from .errors import WorkflowError


class Output(NamedTuple):
    node: Node
    slot: int


class WidgetValue(NamedTuple):
    """A reference to a widget's value on a primitive or a subgraph node."""

    node: Node
    name: str


class _Wire(NamedTuple):
    """An unresolved link, and the socket type that its consumer needs."""

    graph: Graph
    link: Link
    type: str


Source = Output | WidgetValue | None


class Wires:
    """Resolves links, and memoises each so that it is followed once however many inputs share it."""

    def __init__(self) -> None:
        self._known: dict[_Wire, Source] = {}

    def source(self, node: Node, socket: Socket) -> Source:
        """Returns the output or widget that feeds `socket`, or None if nothing does."""
        followed: set[_Wire] = set()
        at: _Wire | Source = _wire(node, socket, socket.type)
        while isinstance(at, _Wire):
            if at in followed:
                raise WorkflowError(f"The links into input {socket.name!r} of {node.label} run in a cycle.")
            followed.add(at)
            at = self._known[at] if at in self._known else _step(at)
        self._known.update(dict.fromkeys(followed, at))
        return at


def _wire(node: Node, socket: Socket | None, wanted: str) -> _Wire | None:
    return _Wire(node.graph, socket.link, wanted) if socket and socket.link else None


def _step(wire: _Wire) -> _Wire | Source:
    graph, link, wanted = wire
    slot = link.origin_slot
    if graph.owner and link.origin == SUBGRAPH_INPUTS:
        return _leave_subgraph(graph.owner, graph.input_names, slot, wanted)
    node = graph.nodes.get(link.origin)
    if node is None or node.mode == MUTED:
        return None
    if node.mode == BYPASSED:
        socket = _bypass(node, slot, wanted)
        return _wire(node, socket, socket.type) if socket else None
    if node.inner:
        return _Wire(node.inner, node.inner.outputs[slot], wanted) if slot in node.inner.outputs else None
    if node.type == "Reroute":
        return _wire(node, next(iter(node.inputs), None), wanted)
    if node.type == "PrimitiveNode":
        return WidgetValue(node, "value") if node.values else None
    return Output(node, slot)


def _leave_subgraph(owner: Node, names: list[str], slot: int, wanted: str) -> _Wire | Source:
    if not 0 <= slot < len(names):
        raise WorkflowError(f"A link inside {owner.label} starts at subgraph input {slot}, which does not exist.")
    name = names[slot]
    outside = _wire(owner, owner.sockets.get(name), wanted)
    return outside or (WidgetValue(owner, name) if name in owner.values else None)


def _bypass(node: Node, slot: int, wanted: str) -> Socket | None:
    """Returns the input that a bypassed node forwards to `slot`: that slot if its type fits, else the first fit."""
    opposite = node.inputs[slot : slot + 1]
    if wanted in ("*", ""):
        return next(iter(opposite + node.inputs), None)
    given = node.output_types[slot] if 0 <= slot < len(node.output_types) else wanted
    fitting = [item for item in node.inputs if _fits(item.type, given) and _fits(item.type, wanted)]
    exact = [item for item in node.inputs if item.type == wanted]
    return next(iter([item for item in opposite if item in fitting] + exact + fitting), None)


def _fits(one: str, other: str) -> bool:
    ones, others = set(one.lower().split(",")), set(other.lower().split(","))
    return bool(ones & others or {"*", ""} & (ones | others))
