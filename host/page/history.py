"""Reads runs from ComfyUI's history, and builds the `onediff` summary in each history entry."""

from typing import Any

from ...deploy.report import Report
from .prompts import Prompt
from .run import FinishedRun

KEY = "onediff"


def ended(queue: Any, prompt_id: str) -> FinishedRun | None:
    return queue.get_history(prompt_id, map_function=_run).get(prompt_id)


def summary(prompt: Prompt, prompt_id: str, executor: Any, stages: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the `onediff` value for the history entry of the prompt that `executor` has just run."""
    run = FinishedRun(prompt_id, prompt, executor.status_messages, stages)
    reports = [
        {**entry.content.as_dict(), "node": entry.executing, "cached": entry.prompt_id != run.id}
        for entry in run.entries()
        if isinstance(entry.content, Report)
    ]
    return {"reports": reports, "stages": stages}


def _run(item: dict[str, Any]) -> FinishedRun | None:
    """Parses a history item. Returns None for an item with no execution record, which another pack may have added."""
    try:
        stages = item.get(KEY, {}).get("stages", [])
        return FinishedRun(item["prompt"][1], item["prompt"][2], item["status"]["messages"], stages)
    except (LookupError, TypeError):
        return None
