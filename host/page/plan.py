"""The prompts that measure a workflow against stock: they sample and decode twice each way, and save nothing."""

import copy
import graphlib
import uuid
from collections.abc import Collection
from typing import Any

from ..status import stages
from ..status.wording import Line
from ..switch.rewrite import is_added
from ..switch.setting import FLAG
from .prompts import MODELS, Outputs, Prompt, ancestry, is_link, links, title, type_of, with_inputs, without_nodes

END = "OneDiffMeasured"
"""The type of the node that asks for a result. It shows nothing, so ComfyUI lists no asset for its run."""

_PICTURES = ("LATENT", "IMAGE", "MASK")


class CannotMeasure(ValueError):
    pass


async def validate(prompt: Prompt) -> None:
    """Raises with the node and the cause, which ComfyUI's own answer has only in its details."""
    import execution

    for key, node in prompt.items():
        for name, value in node["inputs"].items():
            if is_link(value) and value[0] not in prompt:
                raise CannotMeasure(f"{title(node)} #{key}: its input {name} is linked to a node that is missing.")
    try:
        _in_order(prompt)
    except graphlib.CycleError as error:
        raise CannotMeasure(f"The workflow's links form a circle through node #{error.args[1][0]}.") from None
    _, refusal, _, faults = await execution.validate_prompt(str(uuid.uuid4()), copy.deepcopy(prompt), None)
    for key, fault in faults.items():
        first = fault["errors"][0]
        raise CannotMeasure(f"{title(prompt[key])} #{key}: {first['message']}: {first['details']}"[:400])
    if refusal and refusal["type"] != "prompt_no_outputs":
        raise CannotMeasure(f"{refusal['message']} {refusal['details']}")


def plan(
    prompt: Prompt, outputs: Outputs, ours: Collection[str], output_nodes: Collection[str]
) -> tuple[list[dict[str, Any]], list[Line]]:
    """The four requests for ComfyUI's `/prompt`, with our nodes twice and then without, and notes for the verdict."""
    ends = [key for key, node in prompt.items() if node["class_type"] in output_nodes]
    workers = _workers(prompt, outputs, ours) & ancestry(prompt, ends)
    savers = {key for key in ends if key not in workers and _saves(prompt[key])}
    prompt = _bypassed(prompt, savers, outputs)
    stock = without_nodes(prompt, {name: outputs[name] for name in ours})
    usable = {key: before for key in stock if not savers & (before := ancestry(prompt, [key]))}
    workers &= usable.keys()
    if not workers:
        raise CannotMeasure("There is nothing to measure: no sampler or decoder gets a model that can be sped up.")
    # Whatever reads a timed result and must not run itself is replaced by a node that only asks for that result.
    readers = [key for key in ancestry(prompt, ends) if key not in workers and (key in ends or key not in usable)]
    results = {
        f"{key}.onediff_result{number}": link
        for key in sorted(readers)
        for number, link in enumerate(links(prompt[key]))
        if link[0] in usable and workers & usable[link[0]]
    }
    own_ends = [key for key in ends if key in workers]
    needed = ancestry(prompt, [*own_ends, *(link[0] for link in results.values())])
    names = ", ".join(title(prompt[key]) for key in ends if key in needed)
    notes = [Line(f"These output nodes had to run, and may have saved files: {names}.", "warning")] if names else []
    return [_request(variant, workers, results, own_ends) for variant in (prompt, prompt, stock, stock)], notes


def _in_order(prompt: Prompt) -> list[str]:
    sources = {key: [source for source, _ in links(node) if source in prompt] for key, node in prompt.items()}
    return list(graphlib.TopologicalSorter(sources).static_order())


def _workers(prompt: Prompt, outputs: Outputs, ours: Collection[str]) -> set[str]:
    """The nodes that make a picture from a sped-up model, however the model reaches them."""
    is_switched = any(map(is_added, prompt.values()))
    carriers, workers = set(), set()
    for key in _in_order(prompt):
        node = prompt[key]
        gives = outputs.get(node["class_type"], ())
        stage = stages.stage_of(prompt, key, outputs) if is_switched else None
        if stage == stages.LOADING or (node["class_type"] in ours and any(name in gives for name in MODELS)):
            carriers.add(key)  # A loader may hand on an empty latent too, but loading is not what is measured.
        elif stage in stages.RUN_A_MODEL or any(
            link[0] in carriers and type_of(link, prompt, outputs) not in _PICTURES for link in links(node)
        ):
            carriers.add(key)
            if any(name in gives for name in _PICTURES):
                workers.add(key)
    return workers


def _saves(node: dict[str, Any]) -> bool:
    """ComfyUI does not say which output nodes write files. Those that choose or filter a picture must stay."""
    return "save" in node["class_type"].lower() or any("filename" in name for name in node["inputs"])


def _bypassed(prompt: Prompt, node_ids: Collection[str], outputs: Outputs) -> Prompt:
    """A link to one of these nodes goes to its input of the same type instead, if it has one."""

    def source(value: Any) -> Any:
        while is_link(value) and value[0] in node_ids:
            kind = type_of(value, prompt, outputs)
            same = [link for link in links(prompt[value[0]]) if type_of(link, prompt, outputs) == kind]
            if not same:
                break
            value = same[0]
        return value

    return with_inputs(prompt, source)


def _request(variant: Prompt, workers: set[str], results: dict[str, Any], own_ends: list[str]) -> dict[str, Any]:
    ends: Prompt = {key: {"class_type": END, "inputs": {"value": link}} for key, link in results.items()}
    nodes = variant | ends
    for key in workers:  # An undeclared input reaches only the key of ComfyUI's cache.
        nodes[key] = {**nodes[key], "inputs": {**nodes[key]["inputs"], "onediff_again": uuid.uuid4().hex}}
    return {
        "prompt_id": str(uuid.uuid4()),
        "prompt": nodes,
        "partial_execution_targets": [*own_ends, *results],
        "extra_data": {FLAG: any(map(is_added, variant.values()))},
    }
