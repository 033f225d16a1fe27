"""Tells the user what is going on: a line on the node, and the same line in the log, once."""

import dataclasses
import html
import logging
import sys
from collections import deque

from ..deploy.report import Report
from ..graph.lru import LRU
from .weights.version import weight_versions

log = logging.getLogger("onediff_comfy")

_reports: deque[Report] = deque(maxlen=256)


@dataclasses.dataclass
class _Shown:
    run: int | None = None
    shown: dict[str, str] = dataclasses.field(default_factory=dict)
    logged: set[str] = dataclasses.field(default_factory=set)


_nodes: LRU[_Shown] = LRU(256, _Shown)


def begin(node_id: str | None) -> None:
    """Clears the lines of the node's last execution, which may have been in another workflow."""
    node = _nodes[node_id]
    if (run := weight_versions.run()) != node.run:
        node.run, node.shown = run, {}


def show(node_id: str | None, topic: str, text: str) -> None:
    """A node has one line for each topic, since a checkpoint loader speaks for a UNet and a VAE."""
    lines = _nodes[node_id].shown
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
    level = logging.INFO if reasons <= _nodes[node_id].logged else logging.WARNING
    _nodes[node_id].logged.update(reasons)
    gist = dataclasses.replace(report, recordings=0).line()
    _log_once(node_id, gist, report.line(), level)


def take_reports() -> list[Report]:
    """One report for each run of each sped-up model since the last call."""
    reports = list(_reports)
    _reports.clear()
    return reports


def _log_once(node_id: str | None, gist: str, text: str, level: int) -> None:
    if gist not in _nodes[node_id].logged:
        _nodes[node_id].logged.add(gist)
        log.log(level, "onediff-comfy: %s", text)
