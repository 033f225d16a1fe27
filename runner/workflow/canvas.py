"""The UI format as checked objects, with each use of a subgraph expanded into nodes of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .errors import WorkflowError, expect, node_label, objects
from .widgets import widget_values

MAX_NODES = 10_000
MAX_SUBGRAPH_DEPTH = 32

MUTED, BYPASSED = 2, 4
SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS = "-10", "-20"  # The ids that links use for a subgraph's two edges.
_RENAMED = {
    "T2IAdapterLoader": "ControlNetLoader",
    "ConditioningAverage ": "ConditioningAverage",
    "SDV_img2vid_Conditioning": "SVD_img2vid_Conditioning",
}


class Link(NamedTuple):
    origin: str
    origin_slot: int
    target: str
    target_slot: int


class Socket(NamedTuple):
    name: str
    type: str
    link: Link | None


@dataclass(eq=False)
class Node:
    id: str  # As in the prompt: "7:3" is node 3 inside subgraph node 7.
    type: str
    title: str | None
    search_name: Any  # What %name.widget% patterns call this node.
    mode: Any
    graph: Graph
    inputs: list[Socket]
    output_types: list[str]
    values: dict[str, Any] = field(default_factory=dict)
    inner: Graph | None = None

    @property
    def label(self) -> str:
        return node_label(self.id, self.type)

    @property
    def active(self) -> bool:
        return self.mode not in (MUTED, BYPASSED)


@dataclass(eq=False)
class Graph:
    owner: Node | None  # The subgraph node whose inside this is.
    links: dict[str, Link]
    input_names: list[str]
    nodes: dict[str, Node] = field(default_factory=dict)


class Canvas:
    """Every node of a UI-format document, in `nodes`."""

    def __init__(self, document: Mapping[str, Any], object_info: Mapping[str, Any]) -> None:
        self.nodes: list[Node] = []
        self._object_info = object_info
        definitions = expect(document.get("definitions") or {}, dict, "The workflow's definitions")
        self._subgraphs = {str(item.get("id")): item for item in objects(definitions.get("subgraphs"), "the subgraphs")}
        self._links_of: dict[int, dict[str, Link]] = {}
        self._graph(document, None, ())

    def _graph(self, saved: Mapping[str, Any], owner: Node | None, enclosing: tuple[str, ...]) -> Graph:
        if id(saved) not in self._links_of:
            self._links_of[id(saved)] = dict(map(_link, expect(saved.get("links") or [], list, "The list of links")))
        inputs = objects(saved.get("inputs"), f"the subgraph inputs of {owner.label}") if owner else []
        graph = Graph(owner, self._links_of[id(saved)], [str(item.get("name")) for item in inputs])
        for item in objects(saved.get("nodes"), "the nodes"):
            node = _node(item, graph)
            if graph.nodes.setdefault(str(item["id"]), node) is not node:
                raise WorkflowError(f"Two nodes have the id {node.id}.")
            self.nodes.append(node)
            if len(self.nodes) > MAX_NODES:
                raise WorkflowError(f"The workflow has more than the limit of {MAX_NODES:,} nodes.")
            if node.active:
                self._fill(node, item, enclosing)
        return graph

    def _fill(self, node: Node, saved: Mapping[str, Any], enclosing: tuple[str, ...]) -> None:
        values = saved.get("widgets_values")
        if node.type in self._subgraphs:
            if node.type in enclosing:
                raise WorkflowError(f"The subgraph of {node.label} contains itself.")
            if len(enclosing) == MAX_SUBGRAPH_DEPTH:
                raise WorkflowError(f"Subgraphs are nested deeper than the limit of {MAX_SUBGRAPH_DEPTH} levels.")
            node.inner = self._graph(self._subgraphs[node.type], node, (*enclosing, node.type))
            node.values = _promoted_values(node, node.inner, saved)
        elif node.type in self._object_info:
            node.values = widget_values(self._object_info[node.type], values, node.label)
        elif node.type == "PrimitiveNode" and values:
            node.values = {"value": expect(values, list, f"The widgets_values of {node.label}")[0]}


def _link(saved: Any) -> tuple[str, Link]:
    if isinstance(saved, dict):
        saved = [saved.get(key) for key in ("id", "origin_id", "origin_slot", "target_id", "target_slot")]
    if not isinstance(saved, list) or len(saved) < 5:
        raise WorkflowError(f"A link should name its id, origin, slot, target and slot, but is {saved!r:.40}.")
    origin_slot, target_slot = (_slot(saved[index], saved[0]) for index in (2, 4))
    return str(saved[0]), Link(str(saved[1]), origin_slot, str(saved[3]), target_slot)


def _slot(saved: Any, link_id: Any) -> int:
    is_numeral = isinstance(saved, str) and saved.isdecimal() and len(saved) < 10
    return int(saved) if is_numeral else expect(saved, int, f"A slot of link {link_id}")


def _node(saved: Mapping[str, Any], graph: Graph) -> Node:
    if not isinstance(saved.get("id"), int | str):
        raise WorkflowError(f"A node of type {saved.get('type')!r:.40} has no id.")
    node_id = f"{graph.owner.id}:{saved['id']}" if graph.owner else str(saved["id"])
    kind = expect(saved.get("type"), str, f"The type of node {node_id}")
    label = node_label(node_id, kind)
    inputs = []
    for item in objects(saved.get("inputs"), f"the inputs of {label}"):
        name = expect(item.get("name"), str, f"The name of an input of {label}")
        inputs.append(Socket(name, str(item.get("type", "*")), graph.links.get(str(item.get("link")))))
    return Node(
        id=node_id,
        type=_RENAMED.get(kind, kind),
        title=str(saved["title"]) if saved.get("title") else None,
        search_name=expect(saved.get("properties") or {}, dict, f"The properties of {label}").get("Node name for S&R"),
        mode=saved.get("mode"),
        graph=graph,
        inputs=inputs,
        output_types=[str(item.get("type", "*")) for item in objects(saved.get("outputs"), f"the outputs of {label}")],
    )


def _promoted_values(node: Node, inner: Graph, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The widgets on a subgraph node: one for each of its inputs that leads to a widget inside."""
    inside: dict[int, Any] = {}
    for child in inner.nodes.values():
        for socket in child.inputs:
            if socket.link and socket.link.origin == SUBGRAPH_INPUTS and socket.name in child.values:
                inside.setdefault(socket.link.origin_slot, child.values[socket.name])
    values = {name: inside[slot] for slot, name in enumerate(inner.input_names) if slot in inside}
    names: list[str | None] = list(values)
    if proxies := (saved.get("properties") or {}).get("proxyWidgets"):
        # Pairs of node id and widget name. Only those of node -1, the subgraph node itself, keep their value here.
        pairs = expect(proxies, list, f"The proxyWidgets of {node.label}")
        names = [str(pair[-1]) if isinstance(pair, list) and pair[:1] == ["-1"] else None for pair in pairs]
    in_order = expect(saved.get("widgets_values") or [], list, f"The widgets_values of {node.label}")
    for name, value in zip(names, in_order, strict=False):
        if name in values and value is not None:
            values[name] = value
    return values
