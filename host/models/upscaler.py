"""Accelerates an upscale model by returning a copy of spandrel's descriptor with a hooked network."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy.model.segments import IsBlock, segmented
from ...graph.fallback import Fallback
from .. import pace
from ..accelerator import SMALL_TILE, Accelerator, or_stock
from ..admission import Request
from ..settings import Settings
from ..stack import in_one_chunk
from ..weights.dynamic import is_dynamic
from ..weights.version import weight_version
from . import discover, span
from .family import FOREIGN_KIND
from .hooked import Hook, hooked

_TRAINING_ONLY = {"drop_prob"}
"""Attributes that differ between blocks, but have no effect in eval mode, which spandrel enforces on each call."""
_TILE = 512 * 512
_ACTIVATIONS_PER_VALUE = 1536
"""The bytes that ComfyUI keeps free per element of a tile and per unit of the scale factor."""


@or_stock("Upscaler")
def accelerate(descriptor: Any, settings: Settings) -> Any:
    entry, clone = hook(descriptor, settings), copy.copy(descriptor)
    clone._model = hooked(descriptor._model, entry)
    return clone


def hook(descriptor: Any, settings: Settings) -> Hook:
    import comfy.model_management as manager

    if not isinstance(root := getattr(descriptor, "_model", None), nn.Module):
        raise Fallback("it is not one of ComfyUI's own upscale models", summary=FOREIGN_KIND)
    family = discover.family_of(root, "Upscaler", may_be_a_block=True)
    family = replace(family, prepared=partial(_prepared, family.is_block), labels=family.labels | _TRAINING_ONLY)
    accelerator = Accelerator(family, settings, manager.get_torch_device(), descriptor.dtype)
    run = partial(_run, accelerator, is_dynamic(getattr(descriptor, "patcher", None)), descriptor.scale)
    return Hook(["__call__"], run)


@contextmanager
def _prepared(is_block: IsBlock, network: nn.Module) -> Iterator[None]:
    with span.stateless(network), segmented(network, is_block):
        yield


@in_one_chunk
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
    request = Request(root, x, weight_version(root), dynamic, lambda: x.numel() * scale * _ACTIVATIONS_PER_VALUE)
    with accelerator.running(request):
        return call(x, *args, **kwargs)
