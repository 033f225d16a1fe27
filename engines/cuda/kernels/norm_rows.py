"""A residual sum and its LayerNorm in one pass."""

import torch
import triton.language as tl
from torch import Tensor

from ..fused import FP8
from .launch import kernel, power_of_two, require

_WIDEST = 8192


@kernel("has_residual")
def _norm_rows(x, residual, gamma, beta, total, out, fp8_scale, width, has_residual, eps, WIDTH: tl.constexpr):
    column = tl.arange(0, WIDTH)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    summed = inside & (has_residual != 0)
    value = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, summed, 0.0).to(tl.float32)
    scale, offset = tl.load(gamma + column, inside), tl.load(beta + column, inside)
    tl.store(total + at, value, summed)
    centred = tl.where(inside, value - tl.sum(value, 0) / width, 0.0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 0) / width + eps)
    normal = normal * scale.to(tl.float32) + offset.to(tl.float32)
    if out.dtype.element_ty.is_fp8():
        normal *= 1.0 / tl.load(fp8_scale)
    tl.store(out + at, normal, inside)


def norm_rows(
    x: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor, eps: float, fp8_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    require(len(gamma) == width <= _WIDEST and (residual is None or residual.shape == x.shape))
    x = x.contiguous()
    total = x if residual is None else torch.empty_like(x)
    out = torch.empty_like(x, dtype=x.dtype if fp8_scale is None else FP8)
    padded = power_of_two(width)
    _norm_rows(
        (x.numel() // width, 1, 1),
        x, x if residual is None else residual.contiguous(), gamma.contiguous(), beta.contiguous(), total, out,
        x if fp8_scale is None else fp8_scale, width, int(residual is not None), float(eps),
        WIDTH=padded, num_warps=max(1, padded // 512),
    )  # fmt: skip
    return total, out
