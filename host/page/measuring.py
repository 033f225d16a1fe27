"""Follows the four runs of a measurement through ComfyUI's queue, and compares the second run each way."""

import time
from collections.abc import Sequence
from typing import Any

from ...deploy.report import Report
from ..status import wording
from ..status.wording import Line
from . import history
from .last_run import Run

_NOISE = 1.05
"""Two single runs that are closer than this ratio count as equal."""
_SECONDS_TO_QUEUE = 30
"""A page that has not queued a run by then has gone away."""


class Measurement:
    def __init__(self, prompt_ids: Sequence[str], notes: Sequence[Line]) -> None:
        self._ids, self._notes, self._deadline = prompt_ids, notes, time.monotonic() + _SECONDS_TO_QUEUE
        self._awaited = set(prompt_ids)
        self.left = len(prompt_ids)

    def follow(self, queue: Any) -> list[Line] | None:
        """Gives the verdict when no run is left. One that is cancelled or fails takes the others with it."""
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
        return None if self.left else self._verdict(over)

    def _verdict(self, runs: Sequence[Run | None]) -> list[Line]:
        for run in runs:
            if run is None or run.cancel:
                return [Line("The measurement was cancelled.", "quiet")]
            if run.error:
                return run.ending(None)
        _, ours, _, stock = (run for run in runs if run)
        reports = [entry.content for entry in ours.entries() if isinstance(entry.content, Report)]
        times = f"Sampling and decoding took {ours.seconds:.2f} s, and {stock.seconds:.2f} s on stock."
        answer = _answer(ours.seconds, stock.seconds, any(report.replays for report in reports))
        causes = [line for report in reports for line in [*wording.problems(report), *wording.remarks(report)]]
        method = Line("One warm run each way, of the workflow as it was when you asked.", "quiet")
        return [answer, Line(times), *self._notes, *dict.fromkeys(causes), method]


def _answer(ours: float, stock: float, is_sped_up: bool) -> Line:
    if not is_sped_up:
        return Line("Nothing was sped up, so any difference is noise.", "warning")
    if stock > _NOISE * ours:
        return Line(f"{stock / max(ours, 1e-3):.2f} times as fast as stock.", "good")
    if ours > _NOISE * stock:
        return Line(f"Slower than stock: it takes {ours / max(stock, 1e-3):.2f} times as long.", "warning")
    return Line("About as fast as stock.", "warning")
