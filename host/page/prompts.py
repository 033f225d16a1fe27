"""Rewrites of a prompt in API format, which put the pack's nodes in or take them out. None edits its argument."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

Prompt = dict[str, dict[str, Any]]
Outputs = Mapping[str, Sequence[Any]]
"""The output types of each node type."""

SPEEDUPS = {
    "MODEL": "ModelSpeedup",
    "CONTROL_NET": "ControlnetSpeedup",
    "VAE": "VaeSpeedup",
    "UPSCALE_MODEL": "UpscaleModelSpeedup",
}

_ADDED = ".onediff"
_INPUTS = {
    "MODEL": "model",
    "CONTROL_NET": "control_net",
    "VAE": "vae",
    "UPSCALE_MODEL": "upscale_model",
    "LATENT": "samples",
}
"""The input that one of our nodes hands on, by its type."""
_STOCK_LOADERS = {"ckpt_name": "CheckpointLoaderSimple", "control_net_name": "ControlNetLoader"}


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], int)


def links(node: dict[str, Any]) -> list[list[Any]]:
    return [value for value in node.get("inputs", {}).values() if is_link(value)]


def type_of(link: list[Any], prompt: Prompt, outputs: Outputs) -> str | None:
    """None for a broken link, which ComfyUI's validation reports, and for an output that is a list of choices."""
    types = outputs.get(prompt.get(link[0], {}).get("class_type", ""), ())
    return types[link[1]] if 0 <= link[1] < len(types) and isinstance(types[link[1]], str) else None


def has_nodes(prompt: Prompt, workflow: Mapping[str, Any], class_types: Collection[str]) -> bool:
    """It also looks into the `workflow` that the prompt came from, because a bypassed node is only there."""
    graphs = [workflow, *(workflow.get("definitions") or {}).get("subgraphs", ())]
    saved = [node.get("type") for graph in graphs for node in graph.get("nodes", ())]
    return any(name in class_types for name in [*saved, *(node.get("class_type") for node in prompt.values())])


def with_speedups(prompt: Prompt, outputs: Outputs) -> Prompt:
    """Puts a speed-up node after each loader, which is any node that gives a model without being given one."""
    added: Prompt = {}

    def rewired(value: Any) -> Any:
        if not is_link(value) or (kind := type_of(value, prompt, outputs) or "") not in SPEEDUPS:
            return value
        source = prompt[value[0]]
        if any(type_of(link, prompt, outputs) == kind for link in links(source)):
            return value
        node_id = f"{value[0]}{_ADDED}{value[1]}"  # The id is the same in each queue, so ComfyUI's cache keeps working.
        inputs = {_INPUTS[kind]: value, "engine": "auto"}
        added[node_id] = {"class_type": SPEEDUPS[kind], "inputs": inputs, "_meta": {"title": f"After {title(source)}"}}
        return [node_id, 0]

    return _with_inputs(prompt, rewired) | added


def is_added(node_id: str) -> bool:
    """Whether `with_speedups` made this node."""
    return node_id.rstrip("0123456789").endswith(_ADDED)


def without_added(prompt: Prompt) -> Prompt:
    """Undoes `with_speedups`."""
    sources = {node_id: links(node)[0] for node_id, node in prompt.items() if is_added(node_id)}
    kept = {node_id: node for node_id, node in prompt.items() if node_id not in sources}
    return _with_inputs(kept, lambda value: sources.get(value[0], value) if is_link(value) else value)


def hiding_added(prompt: Prompt, extra_data: dict[str, Any]) -> dict[str, Any]:
    """Nodes that save a file write `extra_pnginfo` after the prompt that ran, so readers get the user's prompt."""
    if not any(map(is_added, prompt)):
        return extra_data
    return {**extra_data, "extra_pnginfo": {**extra_data.get("extra_pnginfo", {}), "prompt": without_added(prompt)}}


def without_nodes(prompt: Prompt, ours: Outputs) -> Prompt:
    """Our loaders become the stock ones. Our other nodes give way to the input that they hand on."""
    kept: Prompt = {}
    sources: dict[str, Any] = {}
    for node_id, node in prompt.items():
        inputs = node["inputs"]
        if node["class_type"] not in ours:
            kept[node_id] = node
        elif file := next((key for key in _STOCK_LOADERS if key in inputs), None):
            kept[node_id] = {"class_type": _STOCK_LOADERS[file], "inputs": {file: inputs[file]}}
        else:
            sources[node_id] = next((inputs.get(_INPUTS.get(kind)) for kind in ours[node["class_type"]]), None)

    def source(value: Any) -> Any:
        return source(sources[value[0]]) if is_link(value) and value[0] in sources else value

    return _with_inputs(kept, source)


def title(node: dict[str, Any]) -> str:
    return str(node.get("_meta", {}).get("title") or node["class_type"])


def ancestry(prompt: Prompt, node_ids: Collection[str]) -> set[str]:
    """These nodes and all that they depend on."""
    found, pending = set(), list(node_ids)
    while pending:
        if (node_id := pending.pop()) in prompt and node_id not in found:
            found.add(node_id)
            pending += [source for source, _ in links(prompt[node_id])]
    return found


def _with_inputs(prompt: Prompt, change: Any) -> Prompt:
    return {
        node_id: {**node, "inputs": {name: change(value) for name, value in node.get("inputs", {}).items()}}
        for node_id, node in prompt.items()
    }
