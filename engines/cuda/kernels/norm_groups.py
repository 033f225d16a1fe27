"""Channels-last GroupNorm, fused with the bias and time embedding before it and the SiLU after it.

There are three launches: per-channel moments over chunks of pixels, a scale and an offset per channel, and one pass
that applies them. The bias and the embedding only shift a channel's mean, so they are never added to the large tensor.
Moments are taken relative to a sampled value and merged as deviations, which avoids catastrophic cancellation in the
variance of a large flat area.
"""

import torch
from torch import Tensor

from .launch import Kernel, cdiv, pixels, require

_ROWS, _APPLIED_ROWS, _COLUMNS, _MERGE = 32, 64, 64, 1024
_PROGRAMS = 1056
_moments = Kernel("group_moments")
_affine = Kernel("group_affine")
_apply = Kernel("group_apply")


def norm_groups(
    x: Tensor,
    bias: Tensor | None,
    shift: Tensor | None,
    groups: int,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    silu: bool,
) -> Tensor:
    batch, channels, height, width = x.shape
    require(channels % 8 == 0, "the channels are not a multiple of 8")
    require(channels // groups <= _MERGE, "a group has too many channels")
    require(batch < 2**16, "the batch is too large for the grid")
    require(len(gamma) == channels, "the norm's weight has another shape")
    require(shift is None or shift.shape == (batch, channels, 1, 1), "the shift is not one vector per image")
    x, area, across = pixels(x), height * width, cdiv(channels, _COLUMNS)
    run = cdiv(cdiv(area, cdiv(_PROGRAMS, batch * across)), 2 * _ROWS) * 2 * _ROWS
    runs = cdiv(area, run)
    moments = x.new_empty((batch, runs, 2, channels), dtype=torch.float32)
    affine = x.new_empty((batch, 3, channels), dtype=torch.float32)
    out = torch.empty_like(x)
    _moments((across, runs, batch), x, moments, area, channels, run, ROWS=_ROWS, COLUMNS=_COLUMNS)
    _affine(
        (groups, batch, 1),
        moments, x if bias is None else bias.contiguous(), x if shift is None else shift.contiguous(),
        gamma.contiguous(), beta.contiguous(), affine, area, channels, run, runs, channels // groups,
        int(bias is not None), int(shift is not None), float(eps),
        MERGE=_MERGE, num_warps=8,
    )  # fmt: skip
    grid = cdiv(area, _APPLIED_ROWS) * across, batch, 1
    _apply(grid, x, affine, out, area, channels, int(silu), ROWS=_APPLIED_ROWS, COLUMNS=_COLUMNS)
    return out
