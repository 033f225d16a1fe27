"""Marks a prompt as switched on by adding an unlinked marker node. No function mutates its arguments.

The marker travels through ComfyUI's queue and history, and `host/executor.py` removes it before the prompt runs.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..page.prompts import MODELS, Prompt, ancestry, outputs_of, title

NODE = "OneDiffSwitch"
_ID = "onediff-switch"
_MUTED, _BYPASSED = 2, 4


def with_marker(prompt: Prompt, left: Mapping[str, str] | None = None) -> Prompt:
    """Returns `prompt` with a marker node. `left` is the result of `left_to_nodes`."""
    prompt, key = without_marker(prompt), _ID
    while key in prompt:
        key += "-"
    return prompt | {key: {"class_type": NODE, "inputs": {"engine": "auto", "left": dict(left or {})}}}


def without_marker(prompt: Prompt) -> Prompt:
    return {key: node for key, node in prompt.items() if not is_marker(node)}


def is_marker(node: Mapping[str, Any]) -> bool:
    return node.get("class_type") == NODE


def left_to_nodes(prompt: Prompt, workflow: Mapping[str, Any], ours: Collection[str]) -> dict[str, str]:
    """Maps each socket type that the switch must skip to one of the workflow's own speed-up nodes for that type.

    A node counts if an output depends on it, or if the user has bypassed or muted it, which only `workflow` shows.
    """
    import nodes

    classes = nodes.NODE_CLASS_MAPPINGS
    output_ids = [
        key for key, node in prompt.items() if getattr(classes.get(node.get("class_type")), "OUTPUT_NODE", False)
    ]
    wired = [
        (prompt[key].get("class_type", ""), f"{title(prompt[key])} #{key}")
        for key in sorted(ancestry(prompt, output_ids))
    ]
    left: dict[str, str] = {}
    for class_type, name in [*wired, *_inactive_nodes(workflow)]:
        if class_type in ours and "engine" in classes[class_type].INPUT_TYPES().get("optional", {}):
            left = {kind: name for kind in outputs_of([class_type])[class_type] if kind in MODELS} | left
    return left


def _inactive_nodes(workflow: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    """Yields the type and name of each node that is bypassed or muted, or is inside a subgraph that is."""
    import nodes

    subgraphs = {graph.get("id"): graph for graph in (workflow.get("definitions") or {}).get("subgraphs", ())}
    pending, seen = [(workflow, False)], set()
    while pending:
        graph, is_outer_off = pending.pop()
        for node in graph.get("nodes", ()):
            kind, is_off = node.get("type"), is_outer_off or node.get("mode") in (_MUTED, _BYPASSED)
            if kind in subgraphs and (kind, is_off) not in seen:
                seen.add((kind, is_off))
                pending.append((subgraphs[kind], is_off))
            elif is_off:
                name = node.get("title") or nodes.NODE_DISPLAY_NAME_MAPPINGS.get(kind, kind)
                yield kind, f"{name} #{node.get('id')}, which is bypassed or muted"
