"""Measures a workflow against stock: it samples and decodes twice each way, and compares the second runs."""

import graphlib
import uuid
from collections.abc import Collection, Sequence
from typing import Any

from ...deploy.report import Report
from ..status import wording
from ..status.wording import Line
from .last_run import Run
from .prompts import SPEEDUPS, Outputs, Prompt, ancestry, links, type_of, without_nodes

_PICTURES = ("LATENT", "IMAGE", "MASK")
_NOISE = 1.05
"""Two single runs that are closer than this ratio count as equal."""


class NothingToMeasure(ValueError):
    pass


def plan(
    prompt: Prompt, outputs: Outputs, ours: Collection[str], output_nodes: Collection[str]
) -> list[dict[str, Any]]:
    """The four requests for ComfyUI's `/prompt`: with our nodes twice, then without them twice.

    The nodes that save or show a result are replaced, so that measuring leaves no files.
    """
    ends = [key for key, node in prompt.items() if node["class_type"] in output_nodes]
    stock = without_nodes(prompt, {name: outputs[name] for name in ours})
    workers = _workers(prompt, outputs, ours) & ancestry(prompt, ends) & stock.keys()
    if not workers:
        raise NothingToMeasure("There is nothing to measure: no sampler or decoder gets a model that can be sped up.")
    timed = workers | {key for key in stock if workers & ancestry(prompt, [key])}
    return [_request(variant, workers, timed, ends, prompt) for variant in (prompt, prompt, stock, stock)]


def _workers(prompt: Prompt, outputs: Outputs, ours: Collection[str]) -> set[str]:
    """The nodes that make a picture from a sped-up model, however the model reaches them."""
    sources = {key: [source for source, _ in links(node) if source in prompt] for key, node in prompt.items()}
    carriers, workers = set(), set()
    for key in graphlib.TopologicalSorter(sources).static_order():
        kind = prompt[key]["class_type"]
        gives = outputs.get(kind, ())
        if kind in ours and any(name in gives for name in SPEEDUPS):
            carriers.add(key)
        elif any(
            link[0] in carriers and type_of(link, prompt, outputs) not in _PICTURES for link in links(prompt[key])
        ):
            carriers.add(key)
            if any(name in gives for name in _PICTURES):
                workers.add(key)
    return workers


def _request(variant: Prompt, workers: set[str], timed: set[str], ends: list[str], prompt: Prompt) -> dict[str, Any]:
    nodes, targets = dict(variant), [key for key in ends if key in workers]
    for key in workers:  # An undeclared input reaches only the key of ComfyUI's cache.
        nodes[key] = {**nodes[key], "inputs": {**nodes[key]["inputs"], "onediff_again": uuid.uuid4().hex}}
    for key in ends:
        for number, link in enumerate(links(prompt[key])):
            if key not in workers and link[0] in timed:
                targets.append(f"{key}.onediff_result{number}")
                nodes[targets[-1]] = {"class_type": "PreviewAny", "inputs": {"source": link}}
    return {"prompt_id": str(uuid.uuid4()), "prompt": nodes, "partial_execution_targets": targets}


def verdict(runs: Sequence[Run | None]) -> list[Line]:
    """`runs` are those of `plan`, with None for one that was taken out of the queue."""
    for run in runs:
        if run is None or run.cancel:
            return [Line("The measurement was cancelled.", "quiet")]
        if run.error:
            return run.ending(None)
    _, ours, _, stock = (run for run in runs if run)
    reports = [entry.content for entry in ours.entries() if isinstance(entry.content, Report)]
    times = f"Sampling and decoding took {ours.seconds:.2f} s, and {stock.seconds:.2f} s on stock."
    if not any(report.replays for report in reports):
        answer = Line("Nothing was sped up, so any difference is noise.", "warning")
    elif stock.seconds > _NOISE * ours.seconds:
        answer = Line(f"{stock.seconds / max(ours.seconds, 1e-3):.2f} times as fast as stock.", "good")
    elif ours.seconds > _NOISE * stock.seconds:
        answer = Line(
            f"Slower than stock: it takes {ours.seconds / max(stock.seconds, 1e-3):.2f} times as long.", "warning"
        )
    else:
        answer = Line("About as fast as stock.", "warning")
    causes = [line for report in reports for line in [*wording.problems(report), *wording.remarks(report)]]
    method = Line("One warm run each way, of the workflow as it was when you asked.", "quiet")
    return [answer, Line(times), *dict.fromkeys(causes), method]
