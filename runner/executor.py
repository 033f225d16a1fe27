"""Runs ComfyUI's validator and executor, and raises their failures as exceptions."""

import copy
import inspect
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management
import execution
import folder_paths

from ..host.status.tracking import take_reports, texts
from . import diagnosis
from .boot import captured_warnings
from .errors import Interrupted
from .observer import Observer
from .result import Outputs, Prompt, Result


class Executor(execution.PromptExecutor):
    """A long-lived executor, like a server's. It skips nodes whose inputs have not changed since the last run."""

    def __init__(self, server: Any) -> None:
        super().__init__(server, execution.CacheType.CLASSIC, {"lru": 0, "ram": 0, "ram_inactive": 0})
        self._failure: tuple[str, BaseException] | None = None

    def handle_execution_error(
        self, prompt_id: str, prompt: Prompt, outputs: Any, executed: Any, error: dict[str, Any], ex: BaseException
    ) -> None:
        self._failure = (error["node_id"], ex)

    async def run(self, prompt: Prompt, on_node: Callable[[str], None], workflow: dict[str, Any] | None) -> Result:
        prompt_id = self.server.last_prompt_id = str(uuid.uuid4())
        with captured_warnings():
            _, error, output_nodes, node_errors = await execution.validate_prompt(prompt_id, prompt, None)
        if error or node_errors:
            raise diagnosis.invalid(prompt, error, node_errors)

        self._failure = None
        take_reports()
        observer = Observer(on_node)
        extra = {"extra_pnginfo": {"workflow": copy.deepcopy(workflow)}} if workflow else {}  # Nodes may edit it.
        started = time.perf_counter()
        with observer.watching(self.server):
            await self.execute_async(prompt, prompt_id, {"client_id": "headless", **extra}, output_nodes)
        seconds = time.perf_counter() - started

        outputs = await self._outputs(prompt)
        self._raise_failure(prompt, outputs)
        return Result(
            prompt=prompt,
            outputs=outputs,
            images=self._images(),
            reports=take_reports(),
            statuses=observer.statuses | texts(prompt_id),
            seconds=seconds,
            node_seconds=observer.node_seconds,
            step_seconds=observer.step_seconds(),
            sampled=observer.sampled,
        )

    def _raise_failure(self, prompt: Prompt, outputs: Outputs) -> None:
        if self._failure is None:
            return
        (node_id, cause), self._failure = self._failure, None
        if isinstance(cause, comfy.model_management.InterruptProcessingException):
            raise Interrupted(f"interrupted at node {node_id} ({prompt[node_id]['class_type']})")
        raise diagnosis.failed(prompt, outputs, node_id, cause) from cause

    async def _outputs(self, prompt: Prompt) -> Outputs:
        outputs = {}
        for node_id in prompt:
            entry = self.caches.outputs.get(node_id)
            if inspect.isawaitable(entry):  # In later versions of ComfyUI.
                entry = await entry
            if entry is not None:
                outputs[node_id] = entry.outputs
        return outputs

    def _images(self) -> list[Path]:
        shown = [image for ui in self.history_result["outputs"].values() for image in ui.get("images", ())]
        return [
            Path(folder_paths.get_directory_by_type(image["type"]), image["subfolder"], image["filename"])
            for image in shown
        ]
