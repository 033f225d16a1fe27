"""A residual sum and its LayerNorm in one pass."""

import torch
from torch import Tensor

from ..fused import FP8
from .launch import Kernel, power_of_two, require

_WIDEST = 8192
_norm_rows = Kernel("norm_rows")


def norm_rows(
    x: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor, eps: float, fp8_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    require(len(gamma) == width <= _WIDEST and (residual is None or residual.shape == x.shape))
    x = x.contiguous()
    total = x if residual is None else torch.empty_like(x)
    out = torch.empty_like(x, dtype=x.dtype if fp8_scale is None else FP8)
    padded = max(512, power_of_two(width))
    _norm_rows(
        (x.numel() // width, 1, 1),
        x, x if residual is None else residual.contiguous(), gamma.contiguous(), beta.contiguous(), total, out,
        x if fp8_scale is None else fp8_scale, width, int(residual is not None), float(eps),
        WIDTH=padded, num_warps=padded // 512,
    )  # fmt: skip
    return total, out
