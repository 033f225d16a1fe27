"""Wraps `PromptExecutor.execute_async`, for which ComfyUI has no hook, to apply the switch and time the nodes.

That wrapper is permanent. Every other patch to ComfyUI is undone when the prompt ends.
"""

import functools
import logging
import time
from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..deploy.report import Report
from ..graph.fallback import Fallback, Reason
from .needs import require
from .page import history
from .page.prompts import Prompt
from .settings import Settings
from .status import stages, tracking
from .status.node_clock import NodeClock
from .switch import cache_keys
from .switch.calls import Switch
from .switch.patching import patched_attribute
from .switch.rewrite import is_marker, without_marker

log = logging.getLogger("onediff_comfy")

_OWN_SAMPLER = Reason(
    "this node does not sample through ComfyUI's samplers",
    summary="This node did not use ComfyUI's samplers, and OneDiff cannot reach a model that a node runs by itself.",
)


def install() -> None:
    try:
        execution = require("execution", "PromptExecutor IsChangedCache reset_progress_state add_progress_handler")
        execute = require(execution.PromptExecutor, "execute_async").execute_async
        require("comfy.sampler_helpers", "prepare_model_patcher")
    except Fallback as fallback:
        log.warning("onediff-comfy: the switch does nothing and runs are not timed, because %s", fallback)
        return

    @functools.wraps(execute)
    async def execute_async(executor: Any, prompt: Prompt, prompt_id: str, *args: Any, **kwargs: Any) -> Any:
        run = _PromptRun(prompt, prompt_id)
        with run.watched():
            result = await execute(executor, run.unmarked_prompt, prompt_id, *args, **kwargs)
        try:
            executor.history_result[history.KEY] = history.summary(prompt, prompt_id, executor, run.finish())
        except Exception:  # A failure here must not keep the user's images out of the history.
            log.exception("onediff-comfy could not read a run. Please report this")
        return result

    execution.PromptExecutor.execute_async = execute_async


class _PromptRun:
    """The switch and the node timer for the execution of one prompt."""

    def __init__(self, prompt: Prompt, prompt_id: str) -> None:
        self._id, self._clock, self._started = prompt_id, NodeClock(), time.perf_counter()
        self._marker_id = next((key for key, node in prompt.items() if is_marker(node)), None)
        self.unmarked_prompt = prompt if self._marker_id is None else without_marker(prompt)
        self._switch, state = None, cache_keys.OFF
        if self._marker_id is not None:
            inputs = prompt[self._marker_id].get("inputs", {})
            engine, left = inputs.get("engine", "auto"), inputs.get("left", {})
            self._switch, state = Switch(Settings(engine, self._marker_id), left), f"{engine} {sorted(left)}"
        self._keys = cache_keys.CacheKeys(state)
        self._dynprompt: Any = None

    @contextmanager
    def watched(self) -> Iterator[None]:
        import execution

        reset = execution.reset_progress_state

        def reset_progress_state(prompt_id: str, dynprompt: Any, *args: Any, **kwargs: Any) -> None:
            reset(prompt_id, dynprompt, *args, **kwargs)
            if prompt_id == self._id and self._dynprompt is None:
                self._dynprompt = dynprompt
                execution.add_progress_handler(self._clock.handler())

        with ExitStack() as stack:
            stack.enter_context(patched_attribute(execution, "reset_progress_state", reset_progress_state))
            stack.enter_context(self._keys.applied())
            if self._switch:
                stack.enter_context(self._switch.on())
            yield

    def finish(self) -> list[dict[str, Any]]:
        """Reports the samplers that the switch did not reach, and returns the run's stages."""
        self._clock.stop()
        seconds, graph = time.perf_counter() - self._started, self._dynprompt
        reports: dict[str, list[Report]] = {}
        for entry in list(tracking.entries):
            if entry.prompt_id == self._id and isinstance(entry.content, Report):
                reports.setdefault(entry.caller, []).append(entry.content)
        executions = []
        for key, node_seconds in self._clock.seconds.items():
            stage = stages.stage_of(ChainMap(graph.ephemeral_prompt, graph.original_prompt), key)
            has_sampled = stage == stages.SAMPLING and key in self._clock.with_progress
            if self._switch and has_sampled and all(report.model != "UNet" for report in reports.get(key, ())):
                reports.setdefault(key, []).append(self._report_own_sampler(key))
            executions.append(
                stages.Execution(graph.get_display_node_id(key), stage, node_seconds, reports.get(key, ()))
            )
        if self._switch:
            self._keys.note_sped_up(reports)
        return stages.add_up(executions, seconds)

    def _report_own_sampler(self, node_id: str) -> Report:
        from comfy_execution.utils import CurrentNodeContext

        report = Report("UNet", "stock", reasons={_OWN_SAMPLER: set()}, title="Model")
        with CurrentNodeContext(self._id, node_id):
            tracking.track(self._marker_id, report)
        tracking.log_report(self._marker_id, report)
        return report
