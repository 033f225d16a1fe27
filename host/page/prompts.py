"""Queries and rewrites prompts in API format. No function mutates its arguments."""

import graphlib
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

Prompt = dict[str, dict[str, Any]]
Outputs = Mapping[str, Sequence[Any]]
"""The output types of each node type."""

MODELS = ("MODEL", "CONTROL_NET", "VAE", "UPSCALE_MODEL")
"""The socket types that the pack accelerates."""

_INPUTS = {
    "MODEL": "model",
    "CONTROL_NET": "control_net",
    "VAE": "vae",
    "UPSCALE_MODEL": "upscale_model",
    "LATENT": "samples",
}
"""The name of the input that our nodes pass through, by socket type."""
_STOCK_LOADERS = {"ckpt_name": "CheckpointLoaderSimple", "control_net_name": "ControlNetLoader"}


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], int)


def links(node: dict[str, Any]) -> list[list[Any]]:
    return [value for value in node.get("inputs", {}).values() if is_link(value)]


def type_of(link: list[Any], prompt: Mapping[str, Any], outputs: Outputs) -> str | None:
    """Returns a link's socket type, or None for a combo output or a broken link, which ComfyUI's validator reports."""
    types = outputs.get(prompt.get(link[0], {}).get("class_type", ""), ())
    return types[link[1]] if 0 <= link[1] < len(types) and isinstance(types[link[1]], str) else None


def outputs_of(class_types: Collection[Any]) -> Outputs:
    """Returns the output types of the installed `class_types`.

    Each type is cast to a plain `str`, because some packs use a wildcard subclass that equals every string.
    """
    import nodes

    return {
        name: [str(kind) if isinstance(kind, str) else kind for kind in nodes.NODE_CLASS_MAPPINGS[name].RETURN_TYPES]
        for name in class_types
        if name in nodes.NODE_CLASS_MAPPINGS
    }


def signatures(prompt: Mapping[str, Any]) -> dict[str, str]:
    """Returns a hash of each node's type and upstream inputs, independent of node ids. Nodes in a cycle get none."""
    sorter = graphlib.TopologicalSorter({key: [link[0] for link in links(node)] for key, node in prompt.items()})
    with suppress(graphlib.CycleError):
        sorter.prepare()
    found: dict[str, str] = {}
    while ready := sorter.get_ready():
        for key in filter(prompt.__contains__, ready):
            inputs = sorted(prompt[key].get("inputs", {}).items())
            inputs = [(name, [found.get(value[0]), value[1]] if is_link(value) else value) for name, value in inputs]
            text = json.dumps([prompt[key].get("class_type"), inputs], default=repr, skipkeys=True)
            found[key] = hashlib.sha256(text.encode()).hexdigest()[:16]
        sorter.done(*ready)
    return found


def without_nodes(prompt: Prompt, ours: Outputs) -> Prompt:
    """Returns `prompt` with our loaders replaced by the stock ones, and our other nodes bypassed."""
    kept: Prompt = {}
    sources: dict[str, Any] = {}
    for node_id, node in prompt.items():
        inputs = node.get("inputs", {})
        if node["class_type"] not in ours:
            kept[node_id] = node
        elif file := next((key for key in _STOCK_LOADERS if key in inputs), None):
            kept[node_id] = {"class_type": _STOCK_LOADERS[file], "inputs": {file: inputs[file]}}
        else:
            sources[node_id] = next((inputs.get(_INPUTS.get(kind)) for kind in ours[node["class_type"]]), None)

    def source(value: Any) -> Any:
        return source(sources[value[0]]) if is_link(value) and value[0] in sources else value

    return with_inputs(kept, source)


def title(node: dict[str, Any]) -> str:
    meta = node.get("_meta")
    return str((isinstance(meta, dict) and meta.get("title")) or node.get("class_type"))


def model_files(node: Mapping[str, Any]) -> Iterator[str]:
    """Yields the model files that the node's own inputs name, each with its subfolder."""
    import folder_paths

    endings = (*folder_paths.supported_pt_extensions, ".gguf")
    for value in node.get("inputs", {}).values():
        if isinstance(value, str) and value[-16:].lower().endswith(endings):
            yield value


def ancestry(prompt: Mapping[str, Any], node_ids: Collection[str]) -> set[str]:
    """Returns `node_ids` and all nodes upstream of them."""
    found, pending = set(), list(node_ids)
    while pending:
        if (node_id := pending.pop()) in prompt and node_id not in found:
            found.add(node_id)
            pending += [source for source, _ in links(prompt[node_id])]
    return found


def with_inputs(prompt: Prompt, change: Callable[[Any], Any]) -> Prompt:
    """Returns `prompt` with `change` applied to every input. Unchanged nodes are shared with `prompt`, not copied."""

    def changed(node: dict[str, Any]) -> dict[str, Any]:
        inputs = {name: change(value) for name, value in node.get("inputs", {}).items()}
        return node if all(inputs[name] is node["inputs"][name] for name in inputs) else {**node, "inputs": inputs}

    return {node_id: changed(node) for node_id, node in prompt.items()}
