"""Converts a document in either format to a structurally valid prompt. ComfyUI's validator checks the values."""

import copy
import difflib
import graphlib
import os
import re
from collections.abc import Mapping
from typing import Any

from . import ui_format
from .errors import WorkflowError, expect, node_label
from .limits import MAX_NODES
from .widgets import declared_inputs

_FILE_NAME = re.compile(r"\.\w+( \[\w+\])?\Z")  # LoadImage may append the folder, as in "a.png [input]".


def to_prompt(document: dict[str, Any], object_info: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the API prompt for `document`, without mutating it.

    `object_info` describes the installed node types, as the server's /object_info does.
    """
    prompt = copy.deepcopy(ui_format.convert(document, object_info) if "nodes" in document else _unwrap(document))
    if not prompt:
        raise WorkflowError("The workflow has no nodes to run.")
    if len(prompt) > MAX_NODES:
        raise WorkflowError(f"The workflow has more than the limit of {MAX_NODES:,} nodes.")
    for node_id, node in prompt.items():
        if not isinstance(node, dict) or not isinstance(node.get("class_type"), str):
            raise WorkflowError(f"Not a ComfyUI workflow: it has no list of nodes, and {node_id!r} has no class_type.")
        expect(node.setdefault("inputs", {}), dict, f"The inputs of {_label(prompt, node_id)}")
    _check_types(prompt, object_info)
    _check_links(prompt, object_info)
    for node in prompt.values():
        _localise_paths(node["inputs"], object_info[node["class_type"]])
    return prompt


def _unwrap(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the inner prompt if `document` is the whole body of a /prompt request, as scripts often save it."""
    inner = document.get("prompt")
    return inner if isinstance(inner, dict) and "class_type" not in inner else document


def _label(prompt: dict[str, Any], node_id: str) -> str:
    return node_label(node_id, prompt[node_id]["class_type"])


def _check_types(prompt: dict[str, Any], object_info: Mapping[str, Any]) -> None:
    unknown = {node["class_type"]: node_id for node_id, node in prompt.items() if node["class_type"] not in object_info}
    if not unknown:
        return
    first = next(iter(unknown))
    if first.startswith(("workflow>", "workflow/")):
        remedy = "Group nodes are not supported: convert them to nodes or to subgraphs in ComfyUI, and save again."
    elif close := difflib.get_close_matches(first[:100], object_info, n=1, cutoff=0.9):
        remedy = f"Did you mean {close[0]}? If not, install the node pack that provides it."
    else:
        remedy = (
            "Install the node pack that provides it, or update ComfyUI. "
            "If the node exists only on the page, export the workflow in API format."
        )
    listed = ", ".join(_label(prompt, node_id) for node_id in list(unknown.values())[:10])
    raise WorkflowError(f"Unknown node type: {listed}{' and more' if len(unknown) > 10 else ''}. {remedy}")


def _check_links(prompt: dict[str, Any], object_info: Mapping[str, Any]) -> None:
    order: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for node_id, node in prompt.items():
        for name, link in node["inputs"].items():
            if not isinstance(link, list):
                continue
            where = f"Input {name!r} of {_label(prompt, node_id)}"
            if len(link) != 2 or not isinstance(link[0], str | int) or not isinstance(link[1], int):
                raise WorkflowError(f"{where} should be a value or a [node, output] link, but is {link!r:.40}.")
            origin = link[0] = str(link[0])
            if origin not in prompt:
                raise WorkflowError(f"{where} is linked to node {origin}, which is not in the workflow.")
            if not 0 <= link[1] < len(object_info[prompt[origin]["class_type"]]["output"]):
                raise WorkflowError(f"{where} is linked to output {link[1]}, which {_label(prompt, origin)} lacks.")
            order.add(node_id, origin)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(_label(prompt, node_id) for node_id in error.args[1])
        raise WorkflowError(f"The workflow has a cycle: {cycle}.") from None


def _localise_paths(inputs: dict[str, Any], info: Mapping[str, Any]) -> None:
    """Converts file names in `inputs` to this system's path separator, which ComfyUI uses in its file lists."""
    for item in declared_inputs(info):
        value = inputs.get(item.name)
        if item.kind == "COMBO" and isinstance(value, str) and value not in item.choices and _FILE_NAME.search(value):
            inputs[item.name] = value.replace("\\", os.sep).replace("/", os.sep)
