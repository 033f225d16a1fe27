"""Keeps the last run and the last measurement of each workflow that a page has queued."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ...graph.lru import LRU
from ..status import tracking
from ..status.wording import Line
from . import last_run, measurement
from .last_run import Run

_MOST_WAITING = 4096


@dataclass
class _Workflow:
    run: dict[str, Any] | None = None
    measuring: list[str] = field(default_factory=list)
    """The prompts of a measurement that has not ended."""
    measured: list[Line] = field(default_factory=list)


class Board:
    """A workflow is named by the page, because copies of one file have the same id."""

    def __init__(self, queue: Any, ours: Collection[str]) -> None:
        self._queue, self._ours = queue, ours
        self._workflows: LRU[_Workflow] = LRU(256, _Workflow)
        self._waiting: dict[str, _Workflow] = {}
        """By prompt id. A prompt that failed validation stays here until newer ones push it out."""

    def claim(self, workflow: str, prompt_id: str) -> None:
        self._waiting[prompt_id] = self._workflows[workflow]
        if len(self._waiting) > _MOST_WAITING:
            del self._waiting[next(iter(self._waiting))]

    def claim_measurement(self, workflow: str, prompt_ids: list[str]) -> None:
        self._workflows[workflow].measuring, self._workflows[workflow].measured = prompt_ids, []

    def rename(self, workflow: str, was: str) -> None:
        self._workflows[workflow], self._workflows[was] = self._workflows[was], _Workflow()

    def view(self, name: str) -> dict[str, Any]:
        workflow = self._workflows[name]
        running, queued = ({item[1] for item in items} for items in self._queue.get_current_queue_volatile())
        self._settle()
        left = (running | queued).intersection(workflow.measuring)
        if workflow.measuring and not left:
            workflow.measuring, workflow.measured = [], measurement.verdict([*map(self._ended, workflow.measuring)])
        current = {prompt_id for prompt_id in running if self._waiting.get(prompt_id) is workflow}
        return {
            "run": workflow.run,
            "running": bool(current),
            "building": [node_id for node_id, prompt_id in tracking.building.copy().items() if prompt_id in current],
            "measuring": len(left),
            "measured": [line._asdict() for line in workflow.measured],
        }

    def _settle(self) -> None:
        """Describes the runs of all workflows as soon as they end, because the user may clear ComfyUI's history."""
        ended = sorted(filter(None, map(self._ended, self._waiting)), key=lambda run: run.started)
        latest = {id(workflow := self._waiting.pop(run.id)): (workflow, run) for run in ended}
        for workflow, run in latest.values():
            workflow.run = last_run.describe(run, self._ours)

    def _ended(self, prompt_id: str) -> Run | None:
        return self._queue.get_history(prompt_id, map_function=Run).get(prompt_id)
