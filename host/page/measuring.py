"""Tracks a measurement's four runs in ComfyUI's queue, and compares the second run with us to the second on stock."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...deploy.report import Report, Verdict, duration
from ..status import stages, wording
from ..status.wording import Line
from . import chart, history
from .run import FinishedRun

_NOISE_RATIO = 1.05
"""Two single-run times within this ratio count as equal."""
_SECONDS_TO_QUEUE = 30
"""The time for the page to queue the runs. After it, the page is assumed to be closed."""
_RELOADED = (
    "ComfyUI loaded models again in these runs, as it does with --cache-none, so they are not warm. Their times "
    "include moving each model to the GPU."
)


class MeasurementResult(NamedTuple):
    lines: list[Line]
    chart: dict[str, Any] | None = None


class Measurement:
    def __init__(self, prompt_ids: Sequence[str], notes: Sequence[Line]) -> None:
        self._ids, self._notes, self._deadline = prompt_ids, notes, time.monotonic() + _SECONDS_TO_QUEUE
        self._awaited = set(prompt_ids)
        self.left = len(prompt_ids)

    def poll(self, queue: Any) -> MeasurementResult | None:
        """Returns the result once all runs have ended, else None. A cancelled or failed run cancels the others."""
        import nodes

        with queue.mutex:
            running, queued = ({item[1] for item in items} for items in queue.get_current_queue_volatile())
            runs = {prompt_id: history.ended(queue, prompt_id) for prompt_id in self._ids}
            self._awaited -= running | queued | {prompt_id for prompt_id, run in runs.items() if run}
            coming = running | queued | (self._awaited if time.monotonic() < self._deadline else set())
            over = [run for prompt_id, run in runs.items() if prompt_id not in coming]
            if any(run is None or run.cancel or run.error for run in over):
                while queue.delete_queue_item(lambda item: item[1] in runs):
                    pass
                if running & runs.keys():
                    nodes.interrupt_processing()
        self.left = len(runs) - len(over)
        return None if self.left else self._result(over)

    def _result(self, runs: Sequence[FinishedRun | None]) -> MeasurementResult:
        for run in runs:
            if run is None or run.cancel:
                return MeasurementResult([Line("The measurement was cancelled.", "quiet")])
            if run.error:
                return MeasurementResult(run.ending(None))
        _, ours, _, stock = (run for run in runs if run)
        reports = [entry.content for entry in ours.entries() if isinstance(entry.content, Report)]
        seconds = _timed_seconds(ours), _timed_seconds(stock)
        lines = [
            _comparison_line(*seconds, any(report.replays for report in reports)),
            Line("A run took {:.2f} s, and {:.2f} s on stock, without loading and text encoding.".format(*seconds)),
            *self._notes,
        ]
        slowed = [report for report in reports if report.verdict is not Verdict.SPED_UP]
        lines += dict.fromkeys(line for report in slowed for line in wording.explanation(report))
        if any(stage["stage"] == stages.LOADING for run in (ours, stock) for stage in run.stages):
            lines.append(Line(_RELOADED, "warning"))
        else:
            lines.append(Line("One warm run each way, of the workflow as it was when you asked.", "quiet"))
        return MeasurementResult(lines, chart.chart({"OneDiff": ours, "Stock": stock}))


def _timed_seconds(run: FinishedRun) -> float:
    """Returns the run's time without loading and text encoding, which a warm run gets from ComfyUI's cache."""
    untimed = (stages.LOADING, stages.TEXT_ENCODING)
    return sum(stage["seconds"] for stage in run.stages if stage["stage"] not in untimed)


def _comparison_line(ours: float, stock: float, is_sped_up: bool) -> Line:
    if not is_sped_up:
        return Line("Nothing was sped up, so any difference is noise.", "warning")
    if stock > _NOISE_RATIO * ours:
        return Line(f"Saves {duration(stock - ours)} a run: {stock / max(ours, 1e-3):.2f} times as fast.", "good")
    if ours > _NOISE_RATIO * stock:
        return Line(f"Slower than stock by {duration(ours - stock)} a run.", "warning")
    return Line("About as fast as stock.", "warning")
