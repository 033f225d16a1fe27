"""The hook into an upscale model: a copy of spandrel's descriptor, whose network is hooked."""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...graph.fallback import Fallback
from .. import pace
from ..accelerator import SMALL_TILE, Accelerator, or_stock
from ..settings import Settings
from ..weights.dynamic import is_dynamic
from ..weights.version import weight_version
from . import discover
from .family import FOREIGN_KIND
from .hooked import Hook, hooked

_TILE = 512 * 512
_ACTIVATIONS_PER_VALUE = 1536
"""Bytes for each value of a tile and each step of the scale, which is what ComfyUI keeps free."""


@or_stock("Upscaler")
def accelerate(descriptor: Any, settings: Settings) -> Any:
    entry, clone = hook(descriptor, settings), copy.copy(descriptor)
    clone._model = hooked(descriptor._model, entry)
    return clone


def hook(descriptor: Any, settings: Settings) -> Hook:
    import comfy.model_management as manager

    if not isinstance(root := getattr(descriptor, "_model", None), nn.Module):
        raise Fallback("it is not one of ComfyUI's own upscale models", summary=FOREIGN_KIND)
    accelerator = Accelerator(
        discover.family_of(root, "Upscaler"), settings, manager.get_torch_device(), descriptor.dtype
    )
    run = partial(_run, accelerator, is_dynamic(getattr(descriptor, "patcher", None)), descriptor.scale)
    return Hook(["__call__"], run)


def _run(
    accelerator: Accelerator,
    dynamic: bool,
    scale: int,
    root: Any,
    name: str,
    call: Any,
    x: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if pace.is_small(x):
        accelerator.fall_back(SMALL_TILE, x[:, 0].numel() / _TILE)
        return call(x, *args, **kwargs)
    return accelerator.call(
        root,
        x,
        partial(accelerator.family.measured, root, "forward", partial(call, x, *args, **kwargs)),
        version=weight_version(root),
        dynamic=dynamic,
        activations=lambda: x.numel() * scale * _ACTIVATIONS_PER_VALUE,
    )
