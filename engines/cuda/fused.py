"""The operations that the passes put into a graph, in plain torch.

They define what each kernel computes, and they run wherever a kernel does not fit. All accept any strides.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor


class Unfit(Exception):
    """A kernel does not take these arguments, so its plain form runs."""


def convolve(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    return F.conv2d(x.contiguous(), weight.contiguous(), None, *geometry)


def pointwise(x: Tensor, weight: Tensor) -> Tensor:
    """A 1x1 convolution as a matrix product."""
    return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1)).permute(0, 3, 1, 2)


def add_bias(x: Tensor, bias: Tensor, residual: Tensor | None, residual_bias: Tensor | None) -> Tensor:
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


def geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)


def linear_geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return geglu(F.linear(x, weight, bias))


def stacked_linear(x: Tensor, weight: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
    return F.linear(x, weight).split(list(widths), dim=-1)


def grouped_linear(x: Tensor, addresses: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    return [F.linear(x, weight) for weight in weights]


def short_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, scale=scale)


def upsample(x: Tensor) -> Tensor:
    """Nearest neighbour, to twice the size."""
    return F.interpolate(x, scale_factor=2.0, mode="nearest")
