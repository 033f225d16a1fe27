"""Tracks and logs what our nodes did in each prompt. `last_run.py` reads the entries for the page."""

import dataclasses
import logging
import sys
import time
from collections import ChainMap, deque
from typing import Any

from ...deploy.report import Report
from ...graph.lru import LRU
from ..page.prompts import ancestry, signatures

log = logging.getLogger("onediff_comfy")

CHANGED = "onediff_comfy.changed"
"""The event that makes the page fetch the status again."""


@dataclasses.dataclass(frozen=True)
class Offer:
    """Marks that a node output an accelerated model of this kind, which later nodes may or may not call."""

    model: str


@dataclasses.dataclass(frozen=True)
class Entry:
    content: Report | Offer | str
    node_id: str | None
    """The id of our node that this entry belongs to, if any."""
    prompt_id: str
    executing: str
    """The node that was executing, such as a sampler, or "" outside ComfyUI's executor."""
    signature: str | None
    """The executing node's signature. A later prompt finds this entry by it if ComfyUI has the node cached."""
    time: float
    caller: str = ""
    """The real id of the executing node. It differs from `executing` if a loop or another expansion added the node."""


entries: deque[Entry] = deque(maxlen=2048)
building: dict[str | None, str] = {}
"""Maps each node whose model is being built right now to the prompt's id."""

_untaken: deque[Report] = deque(maxlen=256)
_logged: LRU[set[str]] = LRU(256, set)


def offer(node_id: str | None, model: str) -> None:
    _add(node_id, Offer(model))


def say(node_id: str | None, text: str) -> None:
    _add(node_id, text)
    _log_once(node_id, text, text, logging.INFO)


def track(node_id: str | None, report: Report) -> None:
    """Tracks `report` by reference, because it keeps changing while the current node executes."""
    _add(node_id, report)
    _untaken.append(report)


def log_report(node_id: str | None, report: Report) -> None:
    """Logs `report` unless it repeats an earlier one. Each fallback reason is logged as a warning only once."""
    reasons = {f"{report.model}: {reason}" for reason in report.fallbacks}
    level = logging.INFO if reasons <= _logged[node_id] else logging.WARNING
    _logged[node_id].update(reasons)
    report = dataclasses.replace(report, build_seconds=0, step_seconds=[])  # The run has not ended yet.
    dedupe_key = dataclasses.replace(report, recordings=0, work={}).line()
    if dedupe_key not in _logged[node_id]:
        _log_once(node_id, dedupe_key, report.line(), level)


def set_building(node_id: str | None, is_building: bool) -> None:
    if is_building == (node_id in building):
        return
    if is_building:
        building[node_id] = _progress().prompt_id
    else:
        del building[node_id]
    send(CHANGED, {})


def show_output(node_id: str | None, output: dict[str, Any]) -> None:
    """Replaces the images on a node that is about to raise, because ComfyUI would keep showing its earlier ones."""
    progress = _progress()
    shown = progress.dynprompt.get_display_node_id(node_id)
    send("executed", {"node": node_id, "display_node": shown, "output": output, "prompt_id": progress.prompt_id})


def send(event: str, data: dict[str, Any]) -> None:
    """Sends an event only to the page that queued the current prompt."""
    if (server := prompt_server()) and server.client_id is not None:
        server.send_sync(event, data, server.client_id)


def prompt_server() -> Any:
    """Returns ComfyUI's `PromptServer`, or None if ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def take_reports() -> list[Report]:
    """Returns and clears the reports since the last call: one for each run of each accelerated model."""
    reports = list(_untaken)
    _untaken.clear()
    return reports


def texts(prompt_id: str) -> dict[str, str]:
    """Returns the status text of each node that reported something in this prompt."""
    lines: dict[str, list[str]] = {}
    for entry in list(entries):
        if entry.prompt_id == prompt_id and entry.node_id is not None and not isinstance(entry.content, Offer):
            line = entry.content if isinstance(entry.content, str) else entry.content.line()
            lines.setdefault(entry.node_id, []).append(line)
    return {node_id: "\n".join(found) for node_id, found in lines.items()}


def _add(node_id: str | None, content: Report | Offer | str) -> None:
    from comfy_execution.utils import current_executing_context

    progress, context = _progress(), current_executing_context.get()
    shown = progress.dynprompt.get_display_node_id  # The page does not know the nodes that a loop adds.
    executing = shown(context.node_id) if context else ""
    prompt = ChainMap(progress.dynprompt.ephemeral_prompt, progress.dynprompt.original_prompt)
    signature = signatures({key: prompt[key] for key in ancestry(prompt, [executing])}).get(executing)
    caller = context.node_id if context else ""
    entries.append(Entry(content, shown(node_id), progress.prompt_id, executing, signature, time.time(), caller))


def _progress() -> Any:
    from comfy_execution.progress import get_progress_state

    return get_progress_state()


def _log_once(node_id: str | None, dedupe_key: str, text: str, level: int) -> None:
    if dedupe_key not in _logged[node_id]:
        _logged[node_id].add(dedupe_key)
        log.log(level, "onediff-comfy: %s", text)
