"""Reads the runs in ComfyUI's history, and adds to each one the reports that a script can find there."""

from typing import Any

from ...deploy.report import Report
from .last_run import Run

KEY = "onediff"


def ended(queue: Any, prompt_id: str) -> Run | None:
    return queue.get_history(prompt_id, map_function=_run).get(prompt_id)


def add_reports(queue: Any) -> None:
    """It has to follow a run soon, because our record holds only the last few hundred."""
    with queue.mutex:
        new = [item for item in queue.history.values() if KEY not in item]
    for item in new:
        item[KEY] = {"reports": []}
        if run := _run(item):
            item[KEY]["reports"] = _reports(run)


def _reports(run: Run) -> list[dict[str, Any]]:
    return [
        {**entry.content.as_dict(), "node": entry.executing, "cached": entry.prompt_id != run.id}
        for entry in run.entries()
        if isinstance(entry.content, Report)
    ]


def _run(item: dict[str, Any]) -> Run | None:
    """None for an item that another pack has put there, with no record of an execution."""
    try:
        return Run(item)
    except (LookupError, TypeError):
        return None
