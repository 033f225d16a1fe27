"""From the UI format to the API format, as the page converts it when you press Run."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from .canvas import Canvas, Node
from .text import expand_file_name, expand_prompt
from .widgets import declared_inputs
from .wires import Constant, Output, Wires

_PAGE_ONLY = ("Note", "MarkdownNote", "Reroute", "PrimitiveNode")


def convert(document: Mapping[str, Any], object_info: Mapping[str, Any]) -> dict[str, Any]:
    nodes = Canvas(document, object_info).nodes
    wires = Wires()
    now = datetime.now()

    def title(node: Node) -> str:
        return node.title or object_info.get(node.type, {}).get("display_name") or node.type

    named = {title(node): node for node in reversed(nodes)}
    named.update({str(node.search_name): node for node in reversed(nodes) if node.search_name})

    def widget(node_name: str, name: str) -> Any:
        return named[node_name].values.get(name) if node_name in named else None

    prompt = {}
    for node in nodes:
        if not node.active or node.inner or node.type in _PAGE_ONLY:
            continue
        values, links = dict(node.values), {}
        for socket in node.inputs:
            source = wires.source(node, socket)
            if isinstance(source, Constant):
                values[socket.name] = source.value
            elif isinstance(source, Output):
                links[socket.name] = [source.node.id, source.slot]
        for item in declared_inputs(object_info[node.type]) if node.type in object_info else ():
            value = values.get(item.name)
            if isinstance(value, list):  # A bare list would be taken for a link.
                values[item.name] = {"__value__": value}
            elif isinstance(value, str) and item.options.get("dynamicPrompts"):
                values[item.name] = expand_prompt(value)
            elif isinstance(value, str) and item.name == "filename_prefix":
                values[item.name] = expand_file_name(value, widget, now)
        prompt[node.id] = {"inputs": values | links, "class_type": node.type, "_meta": {"title": title(node)}}
    return prompt
