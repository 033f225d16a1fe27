"""What each of our nodes shows after a run, from ComfyUI's history of the prompt and our own record of it."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from ...deploy.report import Report
from ..status import tracking, wording
from ..status.tracking import Entry, Offer
from ..status.wording import Line
from .prompts import Prompt, is_added, title


class Run:
    """A prompt that has ended. `item` is its entry in ComfyUI's history."""

    def __init__(self, item: dict[str, Any]) -> None:
        self.id: str = item["prompt"][1]
        self.prompt: Prompt = item["prompt"][2]
        messages = dict(item["status"]["messages"])
        self.started: float = messages["execution_start"]["timestamp"] / 1000
        self.seconds: float = item["status"]["messages"][-1][1]["timestamp"] / 1000 - self.started
        self.cached: set[str] = set(messages.get("execution_cached", {}).get("nodes", ()))
        self.error, self.cancel = messages.get("execution_error"), messages.get("execution_interrupted")

    def entries(self) -> list[Entry]:
        """Those of the nodes that finished. A cached node has those of the execution that ComfyUI reused."""
        record, stop = list(tracking.entries), self.error or self.cancel
        own = [e for e in record if e.prompt_id == self.id and not (stop and e.executing == stop["node_id"])]
        earlier = [e for e in record if e.executing in self.cached and e.time < self.started + 1e-3]
        signatures = {node: tracking.signature(self.prompt, node) for node in {e.executing for e in earlier}}
        earlier = [e for e in earlier if e.signature == signatures[e.executing]]
        latest = {e.executing: e.prompt_id for e in earlier}
        return [e for e in earlier if e.prompt_id == latest[e.executing]] + own

    def ending(self, reader: str | None) -> list[Line]:
        """Why the run stopped early, as the node `reader` says it."""
        if self.error:
            failed = self.error["node_id"]
            return [wording.failure(self.error, None if failed == reader else title(self.prompt[failed]))]
        return [Line("The last run was cancelled.", "quiet")] if self.cancel else []


def describe(run: Run, ours: Collection[str]) -> dict[str, Any] | None:
    """None if the run is older than our record."""
    if len(tracking.entries) == tracking.entries.maxlen and tracking.entries[0].time > run.started:
        return None
    entries = run.entries()
    shown = {e.node_id for e in entries} | {key for key, node in run.prompt.items() if node["class_type"] in ours}
    nodes = [_node(run, key, [e for e in entries if e.node_id == key]) for key in run.prompt if key in shown]
    return {"id": run.id, "nodes": [node for node in nodes if node["lines"]]}


def _node(run: Run, node_id: str, entries: list[Entry]) -> dict[str, Any]:
    reports = _reports(run, entries)
    problems = [line for report in reports.values() for line in wording.problems(report)]
    lines = run.ending(node_id) + problems
    lines += [wording.headline(report, subject) for subject, report in reports.items()]
    lines += [line for report in reports.values() for line in wording.remarks(report)]
    lines += [Line(entry.content) for entry in entries if isinstance(entry.content, str)]
    if not (run.error or run.cancel):
        used = {report.model for report in reports.values()}
        offered = [entry.content.model for entry in entries if isinstance(entry.content, Offer)]
        lines += [wording.unused(model) for model in offered if model not in used]
    return {
        "id": node_id,
        "type": run.prompt[node_id]["class_type"],
        "title": title(run.prompt[node_id]),
        "added": is_added(node_id),
        "lines": [line._asdict() for line in dict.fromkeys(lines)],
        "problems": [line.text for line in problems],
        "details": [text for subject, report in reports.items() for text in wording.details(report, subject)],
    }


def _reports(run: Run, entries: list[Entry]) -> dict[str, Report]:
    """One for each model and each node that called it, under a name for the two."""
    callers = {e.executing: title(run.prompt[e.executing]) for e in entries if e.executing in run.prompt}
    repeats = Counter(callers.values())
    reports: dict[str, Report] = {}
    for entry in entries:
        if isinstance(report := entry.content, Report):
            subject = report.title or report.model
            if entry.executing != entry.node_id and (caller := callers.get(entry.executing)):
                subject += f" in {caller}" + (f" #{entry.executing}" if repeats[caller] > 1 else "")
                subject += "" if entry.prompt_id == run.id else " (cached from an earlier run)"
            reports.setdefault(subject, Report(report.model, report.engine, device=report.device)).add(report)
    return reports
