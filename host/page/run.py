"""A finished prompt, assembled from ComfyUI's history and our tracked entries."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..status import tracking, wording
from ..status.tracking import Entry
from ..status.wording import Line
from ..switch.rewrite import is_marker
from .prompts import Prompt, ancestry, signatures, title


class FinishedRun:
    """A finished prompt. `events` are the status messages of ComfyUI's executor."""

    def __init__(self, prompt_id: str, prompt: Prompt, events: Sequence[Any], stages: list[dict[str, Any]]) -> None:
        self.id, self.prompt, self.stages, messages = prompt_id, prompt, stages, dict(events)
        self.marker_id = next((key for key, node in prompt.items() if is_marker(node)), None)
        """The id of the switch's marker node, or None if the switch was off."""
        self.started: float = messages["execution_start"]["timestamp"] / 1000
        self.node_seconds: dict[str, float] = defaultdict(float)
        """The wall time of each node that executed."""
        for stage in stages:
            for node_id, seconds in stage["nodes"].items():
                self.node_seconds[node_id] += seconds
        self.cached: set[str] = set(messages.get("execution_cached", {}).get("nodes", ()))
        self.error, self.cancel = messages.get("execution_error"), messages.get("execution_interrupted")

    def entries(self) -> list[Entry]:
        """Returns the tracked entries of the nodes that finished. A cached node gets those of the reused execution."""
        record, stop = list(tracking.entries), self.error or self.cancel
        own = [e for e in record if e.prompt_id == self.id and not (stop and e.executing == stop["node_id"])]
        earlier: dict[str | None, list[Entry]] = defaultdict(list)
        for entry in record:
            if entry.time < self.started + 1e-3:
                earlier[entry.signature].append(entry)
        reused = []
        for key, signature in signatures(self.prompt).items() if self.cached else ():
            # The cached node's id may have changed since, but our nodes' ids have not.
            if key in self.cached and signature in earlier:
                upstream = {None, self.marker_id, *ancestry(self.prompt, [key])}
                alike = [e for e in earlier[signature] if e.node_id in upstream]
                reused += [replace(e, executing=key) for e in alike if e.prompt_id == alike[-1].prompt_id]
        return sorted(reused, key=lambda entry: entry.time) + own

    def ending(self, reader: str | None) -> list[Line]:
        """Returns the lines that say why the run stopped early, worded for display on the node `reader`."""
        if self.error:
            failed = self.error["node_id"]
            return [wording.failure(self.error, None if failed == reader else self.name(failed))]
        return [Line("The last run was cancelled.", "quiet")] if self.cancel else []

    def name(self, node_id: str) -> str:
        """Returns the node's title, plus its id if another node has the same title."""
        own = title(self.prompt.get(node_id, {"class_type": node_id}))
        return f"{own} #{node_id}" if sum(title(node) == own for node in self.prompt.values()) > 1 else own
