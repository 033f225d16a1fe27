"""Reads the runs in ComfyUI's history, and makes the summary that a script finds in each of them."""

from typing import Any

from ...deploy.report import Report
from .prompts import Prompt
from .run import Run

KEY = "onediff"


def ended(queue: Any, prompt_id: str) -> Run | None:
    return queue.get_history(prompt_id, map_function=_run).get(prompt_id)


def summary(prompt: Prompt, prompt_id: str, executor: Any, stages: list[dict[str, Any]]) -> dict[str, Any]:
    """The value of `onediff` in the history entry of the prompt that `executor` has just run."""
    run = Run(prompt_id, prompt, executor.status_messages, stages)
    reports = [
        {**entry.content.as_dict(), "node": entry.executing, "cached": entry.prompt_id != run.id}
        for entry in run.entries()
        if isinstance(entry.content, Report)
    ]
    return {"reports": reports, "stages": stages}


def _run(item: dict[str, Any]) -> Run | None:
    """None for an item that another pack has put there, with no record of an execution."""
    try:
        stages = item.get(KEY, {}).get("stages", [])
        return Run(item["prompt"][1], item["prompt"][2], item["status"]["messages"], stages)
    except (LookupError, TypeError):
        return None
