"""Builds the chart of one or two runs' wall time: a bar per run, a segment per stage, and a table."""

from collections.abc import Mapping
from typing import Any

from ...deploy.report import Verdict, duration
from ..status import stages
from .run import FinishedRun

_LABELS = {
    stages.LOADING: "Loading",
    stages.TEXT_ENCODING: "Text encoding",
    stages.ENCODING: "VAE encoding",
    stages.DECODING: "Decoding",
    stages.UPSCALING: "Upscaling",
    stages.REST: "The rest",
}
"""Row labels by stage. Any other stage is a single node, and is labelled with that node's name."""


def chart(runs: Mapping[str, FinishedRun]) -> dict[str, Any] | None:
    """Returns the chart's data for `runs`, keyed by bar name.

    The rows show the first run's verdicts and build times.
    """
    if not all(run.stages for run in runs.values()):
        return None
    rows: dict[tuple[str, str], dict[str, list[dict[str, Any]]]] = {}
    labels: dict[tuple[str, str], str] = {}
    for name, run in runs.items():
        for stage in run.stages:
            node = "" if stage["stage"] in _LABELS else next(iter(stage["nodes"]))
            key = stage["stage"], node
            labels.setdefault(key, _LABELS.get(stage["stage"]) or run.name(node))
            rows.setdefault(key, {each: [] for each in runs})[name].append(stage)
    order = sorted(rows, key=lambda key: key[0] == stages.REST)
    return {
        "bars": [_bar(name, [rows[key][name] for key in order]) for name in runs],
        "rows": [_row(labels[key], list(rows[key].values())) for key in order],
    }


def _bar(name: str, by_row: list[list[dict[str, Any]]]) -> dict[str, Any]:
    segments = [
        {"row": row, **{key: stage[key] for key in ("seconds", "build_seconds", "verdict")}}
        for row, found in enumerate(by_row)
        for stage in found
    ]
    seconds = sum(segment["seconds"] for segment in segments)
    return {"name": name, "seconds": seconds, "time": duration(seconds), "segments": segments}


def _row(label: str, by_bar: list[list[dict[str, Any]]]) -> dict[str, Any]:
    verdicts = {stage["verdict"] for stage in by_bar[0]} or {Verdict.NOT.value}
    building = sum(stage["build_seconds"] for stage in by_bar[0])
    return {
        "label": label,
        "verdict": verdicts.pop() if len(verdicts) == 1 else Verdict.PARTLY.value,
        "building": duration(building) if building else None,
        "times": [duration(sum(stage["seconds"] for stage in found)) if found else "" for found in by_bar],
    }
