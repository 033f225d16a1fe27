"""Fuses a residual add and LayerNorm."""

import torch
from torch import Tensor

from ..fused import FP8
from .launch import Kernel, cdiv, power_of_two, require

_MAX_CHANNELS = 8192
_norm_rows = Kernel("norm_rows")


def norm_rows(
    x: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor, eps: float, fp8_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    total = x if residual is None else torch.empty_like(x)
    width, added = x.shape[-1], x if residual is None else residual.contiguous()
    require(len(gamma) == width <= _MAX_CHANNELS, "there are too many channels, or the norm's weight has another shape")
    require(added.shape == x.shape, "the residual's shape differs from the output's")
    out = torch.empty_like(x, dtype=x.dtype if fp8_scale is None else FP8)
    padded = max(256, power_of_two(cdiv(4 * width, 5)))
    _norm_rows(
        (x.numel() // width, 1, 1),
        x, added, gamma.contiguous(), beta.contiguous(), total, out, x if fp8_scale is None else fp8_scale,
        width, int(residual is not None), float(eps),
        WIDTH=padded, num_warps=max(1, padded // 1024),
    )  # fmt: skip
    return total, out
