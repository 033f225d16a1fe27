"""Converts the UI format to the API format, as the page does when you press Run."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from .canvas import Canvas, Node
from .page_only import check_widgets, queued
from .text import expand_file_name, expand_prompt
from .widgets import declared_inputs
from .wires import Output, WidgetValue, Wires


def convert(document: Mapping[str, Any], object_info: Mapping[str, Any]) -> dict[str, Any]:
    canvas = Canvas(document, object_info)
    nodes, wires = canvas.nodes, Wires()
    now = datetime.now()

    def title(node: Node) -> str:
        return node.title or object_info.get(node.type, {}).get("display_name") or node.type

    named = {title(node): node for node in reversed(nodes)}
    named.update({str(node.search_name): node for node in reversed(nodes) if node.search_name})

    def copied(node: Node, name: str) -> Any:
        value = node.values.get(name)
        canvas.size.add(len(str(value)), node.label)
        return value

    def widget(node_name: str, name: str) -> Any:
        return copied(named[node_name], name) if node_name in named else None

    prompt = {}
    for node in queued(nodes, object_info):
        values, links = dict(node.values), {}
        for socket in node.inputs:
            source = wires.source(node, socket)
            if isinstance(source, WidgetValue):
                values[socket.name] = copied(*source)
            elif isinstance(source, Output):
                links[socket.name] = [source.node.id, source.slot]
        for item in declared_inputs(object_info[node.type]) if node.type in object_info else ():
            value = values.get(item.name)
            if isinstance(value, str) and item.options.get("dynamicPrompts"):
                values[item.name] = expand_prompt(value)
            elif isinstance(value, str) and item.name == "filename_prefix":
                values[item.name] = expand_file_name(value, widget, now)
        # A bare list would be taken for a link.
        values = {name: {"__value__": value} if isinstance(value, list) else value for name, value in values.items()}
        prompt[node.id] = {"inputs": values | links, "class_type": node.type, "_meta": {"title": title(node)}}
    check_widgets(nodes, prompt, object_info)
    return prompt
