"""Interpolation."""

import math
from typing import Any

import torch.nn.functional as F

from ..ops import register_op
from .common import Flow, Tensor, per_axis

_PIXEL_CENTRE = {"nearest": 0.0, "nearest-exact": 0.5}


@register_op(F.interpolate)
def interpolate(
    flow: Flow,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    if mode not in _PIXEL_CENTRE:
        raise NotImplementedError(f"{mode} interpolation")
    old = tuple(input.shape)[2:]
    if size is None:
        factors = per_axis(scale_factor, len(old))
        size = [math.floor(length * factor) for length, factor in zip(old, factors, strict=True)]
    new = per_axis(size, len(old))
    if scale_factor is None or recompute_scale_factor:
        factors = tuple(after / before for before, after in zip(old, new, strict=True))

    if factors == (2, 2):
        return flow._C.upsample_nearest_2d(input, 2.0, 2.0)
    # OneFlow's kernel rounds differently at other ratios, so compute the source indices in float32, as torch does.
    for axis, (before, after, factor) in enumerate(zip(old, new, factors, strict=True), start=2):
        if after != before:
            targets = flow.arange(after, device=input.device).to(flow.float32) + _PIXEL_CENTRE[mode]
            sources = flow.clamp(flow.floor(targets * (1 / factor)), max=before - 1).to(flow.int64)
            input = flow._C.gather(input, sources, axis)
    return input
