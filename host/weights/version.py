"""Numbers the executions of nodes, and the loads of a model in them.

A new version makes the blocks look at their weights in full. Writes in between are found by each call's own checks.
"""

from collections.abc import Hashable

from torch import nn

_last_context: object = None
_runs = 0


def current_run() -> int | None:
    """A number for the execution of the current node, or None outside ComfyUI's executor."""
    from comfy_execution.utils import get_executing_context

    global _last_context, _runs
    if (context := get_executing_context()) is None:
        return None
    if context is not _last_context:
        _last_context, _runs = context, _runs + 1
    return _runs


def weight_version(model: nn.Module | None) -> Hashable:
    """`model` is the module that a ModelPatcher manages."""
    run = current_run()
    return run and (run, getattr(model, "current_weight_patches_uuid", None))
