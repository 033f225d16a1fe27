"""Classifies a prompt's nodes into stages by their socket types, and sums a run's wall time by stage."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...deploy.report import Report, Verdict
from ..page.prompts import MODELS, Outputs, links, model_files, outputs_of, type_of

LOADING, TEXT_ENCODING, OTHER, REST = "loading", "text_encoding", "other", "rest"
SAMPLING, ENCODING, DECODING, UPSCALING = RUN_A_MODEL = ("sampling", "encoding", "decoding", "upscaling")

_MEDIA = {"IMAGE", "AUDIO", "VIDEO"}
_SLOW_SECONDS, _SLOW_SHARE = 1.0, 0.1
"""A node is slow if it takes at least this many seconds and this fraction of its run."""


class Execution(NamedTuple):
    """One execution of a node: its stage, wall time and reports."""

    node: str
    """The node's id in the prompt. A node added by a loop or another expansion has the id of its display node."""
    stage: str
    seconds: float
    reports: Sequence[Report]


def stage_of(prompt: Mapping[str, Any], node_id: str, outputs: Outputs | None = None) -> str:
    node = prompt[node_id]
    if outputs is None:
        sources = [prompt[source] for source, _ in links(node) if source in prompt]
        outputs = outputs_of({each.get("class_type") for each in (node, *sources)})
    input_types = {type_of(link, prompt, outputs) or "" for link in links(node)}
    output_types = {kind for kind in outputs.get(node["class_type"], ()) if isinstance(kind, str)}
    outputs_media = bool(output_types & {"LATENT", *_MEDIA})
    if outputs_media and (input_types & {"MODEL", "GUIDER"} or "sampler" in node["class_type"].lower()):
        return SAMPLING
    if "UPSCALE_MODEL" in input_types and "IMAGE" in output_types:
        return UPSCALING
    outputs_model, names_file = bool(output_types.intersection(MODELS)), any(model_files(node))
    # A node that names a model file and returns only a picture, as RIFE does, also runs that model.
    if (outputs_model and (names_file or not input_types)) or (names_file and not outputs_media):
        return LOADING
    if any(kind.endswith("VAE") for kind in input_types):
        if "LATENT" in input_types and output_types & _MEDIA:
            return DECODING
        if "LATENT" in output_types and input_types & _MEDIA:
            return ENCODING
    return TEXT_ENCODING if "CLIP" in input_types and "CONDITIONING" in output_types else OTHER


def is_slow(seconds: float, run_seconds: float) -> bool:
    return seconds >= max(_SLOW_SECONDS, _SLOW_SHARE * run_seconds)


def add_up(executions: Sequence[Execution], run_seconds: float) -> list[dict[str, Any]]:
    """Returns the `onediff.stages` value for ComfyUI's history, whose seconds sum to `run_seconds`.

    Each sampler has its own entry, and so has any other node that is slow or ran an accelerated model. The last entry
    is the remainder, which includes ComfyUI's own time between nodes.
    """
    by_node: dict[tuple[str, str], list[Execution]] = {}
    for each in executions:
        by_node.setdefault((each.node, each.stage), []).append(each)
    groups: dict[tuple[str, Verdict, str | None], list[Execution]] = {}
    rest: list[Execution] = []
    for (node, stage), runs in by_node.items():
        reports = [report for each in runs for report in each.reports]
        if stage != OTHER or reports or is_slow(sum(each.seconds for each in runs), run_seconds):
            own = node if stage in (SAMPLING, OTHER) else None
            groups.setdefault((stage, _verdict(stage, reports), own), []).extend(runs)
        else:
            rest += runs
    stages = [_entry(stage, verdict, runs) for (stage, verdict, _), runs in groups.items()]
    seconds = max(0.0, run_seconds - sum(stage["seconds"] for stage in stages))
    return [*stages, _entry(REST, Verdict.NOT, rest) | {"seconds": seconds}]


def _entry(stage: str, verdict: Verdict, runs: Sequence[Execution]) -> dict[str, Any]:
    building = (min(each.seconds, sum(report.build_seconds for report in each.reports)) for each in runs)
    nodes: dict[str, float] = {}
    for each in runs:
        nodes[each.node] = nodes.get(each.node, 0.0) + each.seconds
    return {
        "stage": stage,
        "nodes": nodes,
        "seconds": sum(nodes.values()),
        "build_seconds": sum(building, 0.0),
        "verdict": verdict.value,
    }


def _verdict(stage: str, reports: Sequence[Report]) -> Verdict:
    verdicts = {report.verdict for report in reports}
    if verdicts <= {Verdict.NOT}:
        return Verdict.NOT
    is_covered = stage in (ENCODING, DECODING, UPSCALING) or any(report.model == "UNet" for report in reports)
    return Verdict.SPED_UP if verdicts == {Verdict.SPED_UP} and is_covered else Verdict.PARTLY
