"""Tells the user what is going on: a line on the node, and the same line in the log, once."""

import dataclasses
import html
import logging
import sys
from collections import deque

from ..deploy.lru import LRU
from ..deploy.report import Report
from .weights.version import weight_versions

log = logging.getLogger("onediff_comfy")

_reports: deque[Report] = deque(maxlen=256)


@dataclasses.dataclass
class _Said:
    run: int | None = None
    shown: dict[str, str] = dataclasses.field(default_factory=dict)
    logged: set[str] = dataclasses.field(default_factory=set)


_said: LRU[_Said] = LRU(256, _Said)


def begin(node_id: str | None) -> None:
    """When a node executes, the lines of its last execution go. That may have been another workflow's node."""
    said = _said[node_id]
    if (run := weight_versions.run()) != said.run:
        said.run, said.shown = run, {}


def show(node_id: str | None, topic: str, text: str) -> None:
    """A node has one line for each topic, since a checkpoint loader speaks for a UNet and a VAE."""
    lines = _said[node_id].shown
    lines[topic] = text
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    if node_id is not None and hasattr(server, "send_progress_text"):
        markup = html.escape("\n".join(lines.values()), quote=False)  # The page shows it as HTML.
        server.send_progress_text(markup, node_id)  # type: ignore[union-attr]


def say(node_id: str | None, text: str) -> None:
    begin(node_id)
    show(node_id, "", text)
    _log_once(node_id, text, text, logging.INFO)


def track(report: Report) -> None:
    _reports.append(report)


def publish(node_id: str | None, report: Report) -> None:
    """Each reason for a fallback is a warning once, however the rest of the line changes."""
    show(node_id, report.model, report.line())
    reasons = {f"{report.model}: {reason}" for reason in report.fallbacks}
    level = logging.INFO if reasons <= _said[node_id].logged else logging.WARNING
    _said[node_id].logged.update(reasons)
    gist = dataclasses.replace(report, recordings=0).line()
    _log_once(node_id, gist, report.line(), level)


def stay_stock(node_id: str | None, model: str, reason: str) -> None:
    report = Report(model, "stock")
    report.fall_back(reason)
    track(report)
    publish(node_id, report)


def take_reports() -> list[Report]:
    """One report for each run of each sped-up model since the last call."""
    reports = list(_reports)
    _reports.clear()
    return reports


def _log_once(node_id: str | None, gist: str, text: str, level: int) -> None:
    if gist not in _said[node_id].logged:
        _said[node_id].logged.add(gist)
        log.log(level, "onediff-comfy: %s", text)
