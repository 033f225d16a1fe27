"""Puts the switch's nodes into a prompt, and takes them out again. Neither edits its argument."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any

from ..page.prompts import (
    MODELS,
    Outputs,
    Prompt,
    is_link,
    links,
    outputs_of,
    signatures,
    title,
    type_of,
    with_inputs,
)

NODE = "OneDiffSwitch"


def has_speedups(prompt: Prompt, workflow: Mapping[str, Any], ours: Collection[str]) -> bool:
    """It also looks into the `workflow` that the prompt came from, because a bypassed node is only there."""
    graphs = [workflow, *(workflow.get("definitions") or {}).get("subgraphs", ())]
    saved = {node.get("type") for graph in graphs for node in graph.get("nodes", ())}
    used = (saved | {node.get("class_type") for node in prompt.values()}).intersection(ours)
    return any(kind in MODELS for kinds in outputs_of(used).values() for kind in kinds)


def with_added(prompt: Prompt) -> Prompt:
    """Puts a node on each output through which a model may first appear.

    A sped-up model remembers the id of its node, and may be cached. So that id comes from what the loader loads, and
    not from the loader's id, which a program such as Krita assigns anew for each prompt.
    """
    prompt = without_added(prompt)
    outputs, marks = outputs_of({node.get("class_type") for node in prompt.values()}), signatures(prompt)
    added: Prompt = {}
    ids: dict[tuple[str, int], str] = {}
    rewired = dict(prompt)
    for key, node in prompt.items():
        for name, link in node.get("inputs", {}).items():
            if not (is_link(link) and link[0] in marks and _takes_node(link, node, name, prompt, outputs)):
                continue
            if (output := (link[0], link[1])) not in ids:
                names = (f"onediff-{marks[link[0]]}-{link[1]}-{number}" for number in itertools.count())
                ids[output] = next(name for name in names if name not in added)
                added[ids[output]] = {
                    "class_type": NODE,
                    "inputs": {"value": link, "type": type_of(link, prompt, outputs), "engine": "auto"},
                    "_meta": {"title": next(model_files(prompt[link[0]]), title(prompt[link[0]]))},
                }
            rewired[key] = {**node, "inputs": {**rewired[key]["inputs"], name: [ids[output], 0]}}
    # A prompt with no loader that we know still gets a node, so that its samplers are watched.
    return rewired | (added or {"onediff": {"class_type": NODE, "inputs": {}}})


def without_added(prompt: Prompt) -> Prompt:
    sources = {key: node["inputs"].get("value") for key, node in prompt.items() if is_added(node)}
    kept = {key: node for key, node in prompt.items() if key not in sources}
    return with_inputs(kept, lambda value: sources.get(value[0], value) if is_link(value) else value)


def is_added(node: Mapping[str, Any]) -> bool:
    return node.get("class_type") == NODE


def model_files(node: Mapping[str, Any]) -> Iterator[str]:
    """The names of the model files that the node's own inputs name."""
    import folder_paths

    endings = (*folder_paths.supported_pt_extensions, ".gguf")
    for value in node.get("inputs", {}).values():
        if isinstance(value, str) and value[-16:].lower().endswith(endings):
            yield PureWindowsPath(value).name


def _takes_node(link: list[Any], reader: dict[str, Any], name: str, prompt: Prompt, outputs: Outputs) -> bool:
    """A node too many costs nothing, since it hands on whatever is no model or is sped up already."""
    import nodes
    from comfy.comfy_types import IO
    from comfy_execution.graph import get_input_info
    from comfy_execution.validation import validate_node_input

    kind, source = type_of(link, prompt, outputs), prompt[link[0]]
    if kind is None or reader.get("class_type") not in outputs:
        return False
    given = [(prompt[each[0]], type_of(each, prompt, outputs)) for each in links(source) if each[0] in prompt]
    if kind in MODELS:
        is_first = all(each != kind for _, each in given)
    else:  # A pipe has a type of its pack's own, and its loader names a file or is handed the name.
        namers = [source, *(node for node, each in given if each in (None, "*", "STRING", "COMBO"))]
        is_first = (kind == "*" or kind not in map(str, IO)) and any(any(model_files(node)) for node in namers)
    if not is_first:
        return False
    wanted, _, options = get_input_info(nodes.NODE_CLASS_MAPPINGS[reader["class_type"]], name)
    if kind not in MODELS and (options or {}).get("rawLink"):  # A loop finds its start through such a link.
        return False
    # Our node fits every socket, so it would hide a wrong link from ComfyUI's validation.
    return wanted is None or bool(validate_node_input(kind, wanted))
