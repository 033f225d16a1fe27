"""The operations that the passes put into a graph, in plain torch.

They define what each kernel computes, and they run wherever a kernel does not fit. All accept any strides, and
any sizes that the operations which they replace accept: a pass sees one size, but its graph runs at every size.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


class Unfit(Exception):
    """A kernel does not take these arguments, so its plain form runs."""


def convolve(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    return F.conv2d(x.contiguous(), weight.contiguous(), None, *geometry)


def pointwise(x: Tensor, weight: Tensor) -> Tensor:
    """A 1x1 convolution as a matrix product."""
    return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1)).permute(0, 3, 1, 2)


def add_bias(
    x: Tensor, bias: Tensor, residual: Tensor | None, residual_bias: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """`out` is a channels-last tensor that may be used for the result."""
    x = x + bias[:, None, None]
    if residual is None:
        return x
    return x + (residual if residual_bias is None else residual + residual_bias[:, None, None])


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
    """GroupNorm of `x` plus a bias per channel and a shift per image and channel."""
    x = x if bias is None else x + bias[:, None, None]
    x = F.group_norm(x if shift is None else x + shift, groups, gamma, beta, eps)
    return F.silu(x) if silu else x


def norm_rows(x: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The sum, and its LayerNorm."""
    x = x if residual is None else x + residual
    return x, F.layer_norm(x, x.shape[-1:], gamma, beta, eps)


def norm_rows_fp8(
    x: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor, eps: float, scale: Tensor
) -> tuple[Tensor, Tensor]:
    total, normal = norm_rows(x, residual, gamma, beta, eps)
    return total, to_fp8(normal, scale)


def geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)


def linear_geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return geglu(F.linear(x, weight, bias))


def stacked_linear(x: Tensor, weight: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return F.linear(x, weight).split(list(widths), dim=-1)


def grouped_linear(x: Tensor, addresses: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    return [F.linear(x, weight) for weight in weights]


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, scale=scale)


def upsample_convolve(x: Tensor, size: Sequence[int] | None, weight: Tensor, quarters: Tensor, bias: Tensor) -> Tensor:
    """Nearest neighbour, to `size` or else to twice the size, and a 3x3 convolution. `quarters` come from `weight`."""
    return F.conv2d(F.interpolate(x, size, None if size else 2.0, mode="nearest"), weight, bias, padding=1)


def to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    """An fp8 tensor always travels with a scale, a float32 number by which it is to be multiplied."""
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def fp8_scale(peak: Tensor) -> Tensor:
    return peak.float().clamp(min=1e-12) / FP8_MAX


def linear_fp8(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    product = F.linear(x.float(), weight.float()) * (x_scale * weight_scale)
    return (product if bias is None else product + bias).to(dtype)


def linear_geglu_fp8(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """The result, and numbers whose greatest is its largest magnitude."""
    result = geglu(linear_fp8(x, x_scale, weight, weight_scale, bias, bias.dtype))
    return result, result.abs().amax().float()[None]


def quantize(x: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    scale = fp8_scale(peaks.amax())
    return to_fp8(x, scale), scale
