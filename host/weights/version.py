"""Tells when a model's weights may have new values at their old addresses.

ComfyUI merges a LoRA before a run, and hook LoRAs in place during one. Others may write to weights between runs.
"""

from collections.abc import Hashable
from typing import Any

from torch import nn


class _WeightVersions:
    def __init__(self) -> None:
        self._context: object = None
        self._runs = 0
        self._writes = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "_WeightVersions":
        """A deep copy of a model carries our callbacks, and they must go on reporting here."""
        return self

    def run(self) -> int | None:
        """A number for the execution of the current node, or None outside ComfyUI's executor."""
        from comfy_execution.utils import get_executing_context

        context = get_executing_context()
        if context is not self._context:
            self._context, self._runs = context, self._runs + 1
        return None if context is None else self._runs

    def note_write(self, *_: Any) -> None:
        self._writes += 1

    def version(self, model: nn.Module | None) -> Hashable:
        """`model` is the module that a ModelPatcher manages."""
        run = self.run()
        return run and (run, self._writes, getattr(model, "current_weight_patches_uuid", None))


weight_versions = _WeightVersions()
