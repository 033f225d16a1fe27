"""Builds the page's summary of a run: a section for each of our nodes, each switched model file and each slow node."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ...deploy.report import Report
from ..status import stages, tracking, wording
from ..status.tracking import Entry, Offer
from ..status.wording import Line
from .chart import chart
from .prompts import title
from .run import FinishedRun
from .sources import ModelSources

_MODULE = "RELATIVE_PYTHON_MODULE"
"""The attribute that ComfyUI sets on each node class, to a name such as "custom_nodes.a_pack"."""
_NOTHING_RAN = Line("Nothing was sped up: the switch was off, and no speed-up node ran.", "quiet")
_NO_MODEL = Line("Nothing was sped up: no sampler, VAE or upscaler ran through OneDiff.", "quiet")


def describe(run: FinishedRun, ours: Collection[str]) -> dict[str, Any] | None:
    """Returns the page's summary of `run`, or None if the run is older than the oldest tracked entry."""
    if len(tracking.entries) == tracking.entries.maxlen and tracking.entries[0].time > run.started:
        return None
    entries, sources = run.entries(), ModelSources(run.prompt)
    reported = [entry for entry in entries if isinstance(entry.content, Report)]
    wired = [key for key, node in run.prompt.items() if node["class_type"] in ours and key != run.marker_id]
    nodes = [_node_section(run, key, entries, reported, sources) for key in wired]
    nodes += _switch_sections(run, [entry for entry in reported if entry.node_id not in wired], sources)
    nodes = [node for node in nodes if node["lines"]]
    lines = run.ending(None) or ([] if nodes else [_NO_MODEL if run.marker_id else _NOTHING_RAN])
    if (nodes or run.marker_id) and not (run.error or run.cancel):
        nodes += _unreached_sections(run, {entry.executing for entry in reported})
    return {"id": run.id, "lines": [line._asdict() for line in lines], "chart": chart({"Total": run}), "nodes": nodes}


def _node_section(
    run: FinishedRun, node_id: str, entries: Sequence[Entry], reported: Sequence[Entry], sources: ModelSources
) -> dict[str, Any]:
    own = [entry for entry in entries if entry.node_id == node_id]
    lines = [Line(entry.content) for entry in own if isinstance(entry.content, str)]
    used = {entry.content.model for entry in own if isinstance(entry.content, Report)}
    offered = [entry.content.model for entry in own if isinstance(entry.content, Offer)]
    for model in [] if run.error or run.cancel else [model for model in offered if model not in used]:
        others = [e.node_id for e in reported if isinstance(e.content, Report) and e.content.model == model]
        later = (key for key in others if key and key in run.prompt and node_id in sources.chain(key, model))
        successor = next((f"{title(run.prompt[key])} #{key}" for key in later), None)
        lines.append(wording.unused(model, bool(others), successor))
    node = run.prompt[node_id]
    section = _section(run, f"{title(node)} #{node_id}", own, lines)
    ending = [line._asdict() for line in run.ending(node_id)]
    return section | {"id": node_id, "type": node["class_type"], "ending": ending, "lines": ending + section["lines"]}


def _switch_sections(run: FinishedRun, reported: Sequence[Entry], sources: ModelSources) -> list[dict[str, Any]]:
    by_files: dict[str, list[Entry]] = {}
    for entry in reported:
        if isinstance(entry.content, Report):
            files = sources.files(entry.executing, entry.content.model)
            by_files.setdefault(" + ".join(files) or run.name(entry.executing), []).append(entry)
    return [_section(run, heading, found) | {"added": True} for heading, found in by_files.items()]


def _unreached_sections(run: FinishedRun, reached: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yields a section for each slow node in which we accelerated no model."""
    import nodes

    total = sum(stage["seconds"] for stage in run.stages)
    for stage in run.stages:
        if stage["stage"] in (stages.LOADING, stages.TEXT_ENCODING, stages.REST):
            continue
        for key, seconds in stage["nodes"].items():
            if key in run.prompt and key not in reached and stages.is_slow(seconds, total):
                module = getattr(nodes.NODE_CLASS_MAPPINGS.get(run.prompt[key]["class_type"]), _MODULE, "")
                pack = module.removeprefix("custom_nodes.") if module.startswith("custom_nodes.") else None
                could_be_wired = stage["stage"] in stages.RUN_A_MODEL and not run.marker_id
                lines = wording.unreached(run.name(key), seconds, pack, could_be_wired=could_be_wired)
                yield _section(run, f"{title(run.prompt[key])} #{key}", [], lines)


def _section(run: FinishedRun, heading: str, entries: Sequence[Entry], more: Sequence[Line] = ()) -> dict[str, Any]:
    """Returns a section with one verdict for each pair of a model and a node that called it."""
    reports: dict[tuple[str, float | None], Report] = {}
    for entry in entries:
        if isinstance(report := entry.content, Report):
            subject, seconds = report.title or report.model, None
            if entry.executing != entry.node_id and entry.executing in run.prompt:
                subject += f" in {run.name(entry.executing)}"
                subject += "" if entry.prompt_id == run.id else " (cached from an earlier run)"
                seconds = run.node_seconds.get(entry.executing)
            reports.setdefault((subject, seconds), Report(report.model, "stock")).add(report)
    lines = [
        line
        for (subject, seconds), report in reports.items()
        for line in (wording.headline(report, subject, seconds), *wording.explanation(report))
    ]
    return {
        "heading": heading,
        "lines": [line._asdict() for line in (*lines, *dict.fromkeys(more))],
        "problems": [line.text for report in reports.values() for line in wording.problems(report)],
        "details": [text for (subject, _), report in reports.items() for text in wording.details(report, subject)],
    }
