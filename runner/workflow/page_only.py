"""Handles nodes that need the page's JavaScript. Each is skipped if that changes nothing, and is an error otherwise."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from .canvas import Node
from .errors import USE_API_FORMAT, WorkflowError

log = logging.getLogger("onediff_comfy.runner")

_NEVER_QUEUED = ("Note", "MarkdownNote", "Reroute", "PrimitiveNode")
_BROADCASTS = ("Anything Everywhere", "Prompts Everywhere", "Seed Everywhere")
_HOLDS_NODES = re.compile(r"workflow[>/]|[0-9a-f]{8}(-[0-9a-f]{4}){3}-")  # A group node, or a subgraph's id.


def queued(nodes: list[Node], object_info: Mapping[str, Any]) -> list[Node]:
    """Returns the nodes that the page would send to the server."""
    linked = {node.graph.nodes.get(s.link.origin) for node in nodes for s in node.inputs if s.link}
    linked |= {n.inner.nodes.get(link.origin) for n in nodes if n.inner for link in n.inner.outputs.values()}
    linked |= {node for node in nodes if any(socket.link for socket in node.inputs)}
    kept: list[Node] = []
    skipped: list[Node] = []
    for node in nodes:
        if node.active and _broadcasts(node, node in linked):
            raise WorkflowError(
                f"The links of {node.label} are made by the page, as Anything Everywhere's are, "
                f"and are not in the file. {USE_API_FORMAT}"
            )
        if not node.active or node.inner or node.type in _NEVER_QUEUED:
            continue
        # The page gives a search name only to nodes that the server has.
        needs_the_server = node.type in object_info or node.search_name or _HOLDS_NODES.match(node.type)
        (kept if needs_the_server or node in linked else skipped).append(node)
    if skipped:
        log.info("Skipping what has no links and is not a server's node: %s", ", ".join(n.label for n in skipped[:10]))
    return kept


def check_widgets(nodes: list[Node], prompt: Mapping[str, Any], object_info: Mapping[str, Any]) -> None:
    """Raises `WorkflowError` if a saved value matches no widget, unless no output node depends on its node."""
    pending = [key for key, node in prompt.items() if object_info.get(node["class_type"], {}).get("output_node")]
    needed = set()
    while pending:
        if (node_id := pending.pop()) in prompt and node_id not in needed:
            needed.add(node_id)
            pending += [value[0] for value in prompt[node_id]["inputs"].values() if isinstance(value, list)]
    for node in nodes:
        if node.widgets.problem and (node.inner or node.id in needed):
            raise WorkflowError(f"Cannot run {node.label} as it was saved: {node.widgets.problem}. {USE_API_FORMAT}")


def _broadcasts(node: Node, is_linked: bool) -> bool:
    converted = (node.saved.get("properties") or {}).get("ue_convert")
    return bool(converted) or node.type == "Seed Everywhere" or (is_linked and node.type.startswith(_BROADCASTS))
