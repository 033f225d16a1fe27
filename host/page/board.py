"""Keeps the last run and the last measurement of each workflow that a page has queued."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...graph.lru import LRU
from ..status import tracking
from . import history, last_run
from .measuring import Measurement, MeasurementResult

_MAX_WAITING = 4096

WorkflowKey = tuple[str | None, str]
"""A user id, and the name that the user's page gave to a workflow."""


@dataclass
class _Workflow:
    run: dict[str, Any] | None = None
    measuring: Measurement | None = None
    measured: MeasurementResult | None = None


class Board:
    """The status of each workflow, keyed by user and by the page's name for it: copies of a file share their id."""

    def __init__(self, queue: Any, ours: Collection[str]) -> None:
        self._queue, self._ours = queue, ours
        self._workflows: LRU[_Workflow] = LRU(256, _Workflow)
        self._waiting: dict[str, _Workflow] = {}
        """The workflow of each unfinished prompt, by prompt id. A prompt that failed validation stays until evicted."""
        self._measurements: dict[Measurement, _Workflow] = {}

    def claim(self, workflow: WorkflowKey, prompt_id: str) -> None:
        self._waiting[prompt_id] = self._workflows[workflow]
        if len(self._waiting) > _MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]

    def measure(self, name: WorkflowKey, measurement: Measurement) -> None:
        workflow = self._measurements[measurement] = self._workflows[name]
        workflow.measuring, workflow.measured = measurement, None

    def rename(self, workflow: WorkflowKey, was: WorkflowKey) -> None:
        self._workflows[workflow], self._workflows[was] = self._workflows[was], _Workflow()

    def view(self, name: WorkflowKey) -> dict[str, Any]:
        workflow = self._workflows[name]
        running = {item[1] for item in self._queue.get_current_queue_volatile()[0]}
        self.poll()
        current = {prompt_id for prompt_id in running if self._waiting.get(prompt_id) is workflow}
        return {
            "run": workflow.run,
            "running": bool(current),
            "building": [node_id for node_id, prompt_id in tracking.building.copy().items() if prompt_id in current],
            "measuring": workflow.measuring.left if workflow.measuring else 0,
            "measured": [line._asdict() for line in workflow.measured.lines] if workflow.measured else [],
            "measured_chart": workflow.measured and workflow.measured.chart,
        }

    def poll(self) -> bool:
        """Collects finished runs before the user can clear ComfyUI's history. Returns True if a measurement ended."""
        ended = filter(None, map(partial(history.ended, self._queue), self._waiting))
        in_order = sorted(ended, key=lambda run: run.started)
        latest = {id(workflow := self._waiting.pop(run.id)): (workflow, run) for run in in_order}
        for workflow, run in latest.values():
            workflow.run = last_run.describe(run, self._ours)
            if workflow.measured and any(line.tone == "error" for line in workflow.measured.lines):
                workflow.measured = None
        results = {each: result for each in self._measurements if (result := each.poll(self._queue))}
        for measurement, result in results.items():
            if (workflow := self._measurements.pop(measurement)).measuring is measurement:
                workflow.measuring, workflow.measured = None, result
        return bool(results)
