"""Builds the prompts that measure a workflow against stock: two runs with us and two without, which save nothing."""

import copy
import graphlib
import uuid
from collections.abc import Collection
from typing import Any

from ..status import stages
from ..status.wording import Line
from ..switch.rewrite import is_marker
from ..switch.setting import FLAG
from .prompts import MODELS, Outputs, Prompt, ancestry, is_link, links, title, type_of, with_inputs, without_nodes

END = "OneDiffMeasured"
"""The type of the sink node that requests a result. It has no UI output, so ComfyUI lists no asset for the run."""

_PICTURES = ("LATENT", "IMAGE", "MASK")


class CannotMeasure(ValueError):
    pass


async def validate(prompt: Prompt) -> None:
    """Raises `CannotMeasure` for an invalid prompt. The message names the node and cause from ComfyUI's details."""
    import execution

    for key, node in prompt.items():
        for name, value in node["inputs"].items():
            if is_link(value) and value[0] not in prompt:
                raise CannotMeasure(f"{title(node)} #{key}: its input {name} is linked to a node that is missing.")
    try:
        _topological_order(prompt)
    except graphlib.CycleError as error:
        raise CannotMeasure(f"The workflow's links form a circle through node #{error.args[1][0]}.") from None
    _, prompt_error, _, node_errors = await execution.validate_prompt(str(uuid.uuid4()), copy.deepcopy(prompt), None)
    for key, node_error in node_errors.items():
        first = node_error["errors"][0]
        raise CannotMeasure(f"{title(prompt[key])} #{key}: {first['message']}: {first['details']}"[:400])
    if prompt_error and prompt_error["type"] != "prompt_no_outputs":
        raise CannotMeasure(f"{prompt_error['message']} {prompt_error['details']}")


def plan(
    prompt: Prompt, outputs: Outputs, ours: Collection[str], output_nodes: Collection[str]
) -> tuple[list[dict[str, Any]], list[Line]]:
    """Returns four `/prompt` requests, two with our nodes and then two without, and notes to show with the result."""
    output_ids = [key for key, node in prompt.items() if node["class_type"] in output_nodes]
    timed = _timed_nodes(prompt, outputs, ours) & ancestry(prompt, output_ids)
    savers = {key for key in output_ids if key not in timed and _saves(prompt[key])}
    prompt = _bypassed(prompt, savers, outputs)
    stock = without_nodes(prompt, {name: outputs[name] for name in ours})
    usable = {key: before for key in stock if not savers & (before := ancestry(prompt, [key]))}
    timed &= usable.keys()
    if not timed:
        raise CannotMeasure("There is nothing to measure: no sampler or decoder gets a model that can be sped up.")
    # A node that reads a timed result but must not run is replaced by a sink that only requests that result.
    readers = [
        key for key in ancestry(prompt, output_ids) if key not in timed and (key in output_ids or key not in usable)
    ]
    results = {
        f"{key}.onediff_result{number}": link
        for key in sorted(readers)
        for number, link in enumerate(links(prompt[key]))
        if link[0] in usable and timed & usable[link[0]]
    }
    timed_outputs = [key for key in output_ids if key in timed]
    needed = ancestry(prompt, [*timed_outputs, *(link[0] for link in results.values())])
    names = ", ".join(title(prompt[key]) for key in output_ids if key in needed)
    notes = [Line(f"These output nodes had to run, and may have saved files: {names}.", "warning")] if names else []
    return [_request(variant, timed, results, timed_outputs) for variant in (prompt, prompt, stock, stock)], notes


def _topological_order(prompt: Prompt) -> list[str]:
    sources = {key: [source for source, _ in links(node) if source in prompt] for key, node in prompt.items()}
    return list(graphlib.TopologicalSorter(sources).static_order())


def _timed_nodes(prompt: Prompt, outputs: Outputs, ours: Collection[str]) -> set[str]:
    """Returns the nodes that produce a latent, image or mask from an accelerated model, however it reaches them."""
    is_switched = any(map(is_marker, prompt.values()))
    with_model, timed = set(), set()
    for key in _topological_order(prompt):
        node = prompt[key]
        output_types = outputs.get(node["class_type"], ())
        stage = stages.stage_of(prompt, key, outputs) if is_switched else None
        if stage == stages.LOADING or (node["class_type"] in ours and any(name in output_types for name in MODELS)):
            with_model.add(key)  # A loader may also output an empty latent, but loading is not timed.
        elif stage in stages.RUN_A_MODEL or any(
            link[0] in with_model and type_of(link, prompt, outputs) not in _PICTURES for link in links(node)
        ):
            with_model.add(key)
            if any(name in output_types for name in _PICTURES):
                timed.add(key)
    return timed


def _saves(node: dict[str, Any]) -> bool:
    """Guesses whether an output node writes files, which ComfyUI does not say. Image choosers and filters must stay."""
    return "save" in node["class_type"].lower() or any("filename" in name for name in node["inputs"])


def _bypassed(prompt: Prompt, node_ids: Collection[str], outputs: Outputs) -> Prompt:
    """Returns `prompt` with each link from `node_ids` rerouted to that node's input of the same type, if it has one."""

    def source(value: Any) -> Any:
        while is_link(value) and value[0] in node_ids:
            kind = type_of(value, prompt, outputs)
            same = [link for link in links(prompt[value[0]]) if type_of(link, prompt, outputs) == kind]
            if not same:
                break
            value = same[0]
        return value

    return with_inputs(prompt, source)


def _request(variant: Prompt, timed: set[str], results: dict[str, Any], timed_outputs: list[str]) -> dict[str, Any]:
    sinks: Prompt = {key: {"class_type": END, "inputs": {"value": link}} for key, link in results.items()}
    nodes = variant | sinks
    for key in timed:  # An undeclared input changes only ComfyUI's cache key, so the node runs again.
        nodes[key] = {**nodes[key], "inputs": {**nodes[key]["inputs"], "onediff_again": uuid.uuid4().hex}}
    return {
        "prompt_id": str(uuid.uuid4()),
        "prompt": nodes,
        "partial_execution_targets": [*timed_outputs, *results],
        "extra_data": {FLAG: any(map(is_marker, variant.values()))},
    }
