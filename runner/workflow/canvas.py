"""Parses the UI format into validated objects, and expands each use of a subgraph into its own nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .errors import WorkflowError, expect, node_label, objects
from .limits import MAX_NODES, MAX_SUBGRAPH_DEPTH, ExpandedSize
from .widgets import Widgets, leftover_error, widget_values

MUTED, BYPASSED = 2, 4
SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS = "-10", "-20"  # The node ids that links use for a subgraph's inputs and outputs.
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
    is_widget: bool


@dataclass(eq=False)
class Node:
    id: str  # As in the prompt: "7:3" is node 3 inside subgraph node 7.
    type: str
    title: str | None
    search_name: Any  # The node's name in %name.widget% patterns.
    mode: Any
    graph: Graph
    inputs: list[Socket]
    output_types: list[str]
    saved: Mapping[str, Any]
    widgets: Widgets = field(default_factory=Widgets)
    inner: Graph | None = None

    @property
    def values(self) -> dict[str, Any]:
        return self.widgets.values

    @cached_property
    def sockets(self) -> dict[str, Socket]:
        return {socket.name: socket for socket in reversed(self.inputs)}

    @property
    def label(self) -> str:
        return node_label(self.id, self.type)

    @property
    def active(self) -> bool:
        return self.mode not in (MUTED, BYPASSED)


@dataclass(eq=False)
class Graph:
    owner: Node | None  # The subgraph node that contains this graph.
    links: dict[str, Link]
    input_names: list[str]
    nodes: dict[str, Node] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> dict[int, Link]:
        """Returns the link into each output slot of a subgraph."""
        return {link.target_slot: link for link in reversed(self.links.values()) if link.target == SUBGRAPH_OUTPUTS}


class Canvas:
    """A parsed UI-format document. `nodes` lists every node, including those inside subgraphs."""

    def __init__(self, document: Mapping[str, Any], object_info: Mapping[str, Any]) -> None:
        self.nodes: list[Node] = []
        self.size = ExpandedSize()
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
            self._fill(node, enclosing)
        return graph

    def _fill(self, node: Node, enclosing: tuple[str, ...]) -> None:
        if node.type in self._subgraphs:
            if node.active:
                node.inner = self._expand(node, enclosing)
                node.widgets = _promoted_widgets(node, node.inner)
        elif node.type in self._object_info:
            node.widgets = widget_values(self._object_info[node.type], node.saved, node.label)
        elif node.type == "PrimitiveNode" and (values := node.saved.get("widgets_values")):
            node.widgets = Widgets(
                {"value": expect(values, list, f"The widgets_values of {node.label}")[0]}, {"value": 0}
            )

    def _expand(self, node: Node, enclosing: tuple[str, ...]) -> Graph:
        if node.type in enclosing:
            raise WorkflowError(f"The subgraph of {node.label} contains itself.")
        if len(enclosing) == MAX_SUBGRAPH_DEPTH:
            raise WorkflowError(f"Subgraphs are nested deeper than the limit of {MAX_SUBGRAPH_DEPTH} levels.")
        self.size.add(len(str(self._subgraphs[node.type])), node.label)
        return self._graph(self._subgraphs[node.type], node, (*enclosing, node.type))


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
        link = graph.links.get(str(item.get("link")))
        inputs.append(Socket(name, str(item.get("type", "*")), link, bool(item.get("widget"))))
    return Node(
        id=node_id,
        type=_RENAMED.get(kind, kind),
        title=str(saved["title"]) if saved.get("title") else None,
        search_name=expect(saved.get("properties") or {}, dict, f"The properties of {label}").get("Node name for S&R"),
        mode=saved.get("mode"),
        graph=graph,
        inputs=inputs,
        output_types=[str(item.get("type", "*")) for item in objects(saved.get("outputs"), f"the outputs of {label}")],
        saved=saved,
    )


def _promoted_widgets(node: Node, inner: Graph) -> Widgets:
    """Returns a subgraph node's widgets: one for each input that feeds an inner widget, even of a bypassed node."""
    slots, widgets = set(), Widgets()
    for child in inner.nodes.values():
        for name, _, link, is_widget in child.inputs:
            if link and link.origin == SUBGRAPH_INPUTS and (is_widget or name in child.values):
                slots.add(link.origin_slot)
                if name in child.values and 0 <= link.origin_slot < len(inner.input_names):
                    widgets.values.setdefault(inner.input_names[link.origin_slot], child.values[name])
    names: list[str | None] = [name for slot, name in enumerate(inner.input_names) if slot in slots]
    promoted = set(names)
    if proxies := (node.saved.get("properties") or {}).get("proxyWidgets"):
        # Pairs of node id and widget name. Only those of node -1, the subgraph node itself, keep their value here.
        pairs = expect(proxies, list, f"The proxyWidgets of {node.label}")
        names = [str(pair[-1]) if isinstance(pair, list) and pair[:1] == ["-1"] else None for pair in pairs]
    in_order = expect(node.saved.get("widgets_values") or [], list, f"The widgets_values of {node.label}")
    for position, (key, value) in enumerate(zip(names, in_order, strict=False)):
        if key is not None and key in promoted and value is not None:
            widgets.values[key], widgets.positions[key] = value, position
    widgets.problem = leftover_error(in_order[len(names) :])
    return widgets
