"""Assigns version numbers to node executions and to the weights that a model has during them.

A new version makes blocks recheck their weights in full. Each call's own checks detect writes within a version.
"""

from collections.abc import Hashable

from torch import nn

_last_context: object = None
_runs = 0


def current_run() -> int | None:
    """Returns a number for the execution of the current node, or None outside ComfyUI's executor."""
    from comfy_execution.utils import get_executing_context

    global _last_context, _runs
    if (context := get_executing_context()) is None:
        return None
    if context is not _last_context:
        _last_context, _runs = context, _runs + 1
    return _runs


def weight_version(model: nn.Module | None) -> Hashable:
    """Returns a value that changes with each run and each set of weight patches. `model` is `ModelPatcher.model`."""
    run = current_run()
    return run and (run, getattr(model, "current_weight_patches_uuid", None))
