"""Writes changed values back into the UI format, so that an image embeds the workflow that produced it."""

import copy
from collections.abc import Mapping
from typing import Any

from .canvas import Canvas
from .errors import WorkflowError
from .prompt import to_prompt
from .wires import WidgetValue, Wires

Values = dict[tuple[str, str], Any]
"""Widget values by node id and input name."""


def values_of(prompt: Mapping[str, Any]) -> Values:
    inputs = (((node_id, name), value) for node_id, node in prompt.items() for name, value in node["inputs"].items())
    return {key: value for key, value in inputs if not isinstance(value, list)}


def with_values(document: dict[str, Any], changes: Values, object_info: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns a copy of `document` with `changes` applied, or None if that would change other values too."""
    if not changes:
        return document
    edited = copy.deepcopy(document)
    try:
        wanted = values_of(to_prompt(document, object_info)) | changes
        _write(edited, changes, object_info)
        found = values_of(to_prompt(edited, object_info))
    except WorkflowError:
        return None
    # A file name may quote the time or a changed value, and does not affect the picture.
    same = all(found.get(key) == value for key, value in wanted.items() if key[1] != "filename_prefix")
    return edited if same else None


def _write(document: dict[str, Any], changes: Values, object_info: Mapping[str, Any]) -> None:
    nodes, wires = {node.id: node for node in Canvas(document, object_info).nodes}, Wires()
    for (node_id, name), value in changes.items():
        if (node := nodes.get(node_id)) is None:
            continue
        source = wires.source(node, node.sockets[name]) if name in node.sockets else None
        for owner, key in [WidgetValue(node, name), *([source] if isinstance(source, WidgetValue) else [])]:
            if key in owner.widgets.positions:
                owner.saved["widgets_values"][owner.widgets.positions[key]] = value
                if isinstance(named := owner.saved.get("widgets_values_named"), dict):
                    named[key] = value
