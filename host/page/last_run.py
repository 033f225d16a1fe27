"""What each of our nodes shows after a run, from ComfyUI's history of the prompt and our own record of it."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...deploy.report import Report
from ..status import tracking, wording
from ..status.tracking import Entry, Offer
from ..status.wording import Line
from ..switch.rewrite import is_added
from .prompts import Prompt, ancestry, links, signatures, title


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
        earlier: dict[str | None, list[Entry]] = defaultdict(list)
        for entry in record:
            if entry.time < self.started + 1e-3:
                earlier[entry.signature].append(entry)
        reused = []
        for key, mark in signatures(self.prompt).items() if self.cached else ():
            if key in self.cached and mark in earlier:  # It may have had another id then, but our nodes had not.
                upstream = {None, *ancestry(self.prompt, [key])}
                alike = [e for e in earlier[mark] if e.node_id in upstream]
                reused += [replace(e, executing=key) for e in alike if e.prompt_id == alike[-1].prompt_id]
        return sorted(reused, key=lambda entry: entry.time) + own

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
    called = {e.content.model for e in entries if isinstance(e.content, Report)}
    shown: dict[str, list[Entry]] = {key: [] for key, node in run.prompt.items() if node["class_type"] in ours}
    for entry in entries:
        shown.setdefault(entry.node_id or entry.executing, []).append(entry)
    after_loader: dict[str, str] = {}
    for key, node in run.prompt.items():  # The switch's nodes after one loader count as one.
        if is_added(node) and (first := after_loader.setdefault(next(iter(links(node)), [key])[0], key)) != key:
            shown[first] += shown.pop(key)
    nodes = [_node(run, key, shown[key], called, ours) for key in run.prompt if key in shown]
    return {"id": run.id, "nodes": [node for node in nodes if node["lines"]]}


def _node(run: Run, node_id: str, entries: list[Entry], called: set[str], ours: Collection[str]) -> dict[str, Any]:
    """`called` are the kinds of model that the run called, through any of our nodes."""
    node, reports = run.prompt[node_id], _reports(run, entries)
    is_wired = node["class_type"] in ours and not is_added(node)
    problems = [line for report in reports.values() for line in wording.problems(report)]
    lines = (run.ending(node_id) if is_wired or entries else []) + problems
    lines += [wording.headline(report, subject) for subject, report in reports.items()]
    lines += [line for report in reports.values() for line in wording.remarks(report)]
    lines += [Line(entry.content) for entry in entries if isinstance(entry.content, str)]
    if is_wired and not (run.error or run.cancel):
        used = {report.model for report in reports.values()}
        offered = [entry.content.model for entry in entries if isinstance(entry.content, Offer)]
        lines += [wording.unused(model, model in called) for model in offered if model not in used]
    return {
        "id": node_id,
        "type": node["class_type"],
        "title": title(node),
        "added": not is_wired,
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
