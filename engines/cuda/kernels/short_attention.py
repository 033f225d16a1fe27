"""Attention over a prompt's few tokens, where the library kernels spend their time starting up."""

import math

from torch import Tensor

from .launch import Kernel, cdiv, has_fast_dot, power_of_two, require

_QUERIES, _KEYS = 64, 32
_short_attention = Kernel("short_attention")


def short_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    batch, heads, queries, width = q.shape
    require(k.shape[2] > 0 and k.shape == v.shape == (batch, heads, k.shape[2], width))
    require(has_fast_dot(q.dtype) and width <= 160 and width % 8 == 0 and batch < 2**16)
    require(all(t.stride(3) == 1 and (heads == 1 or t.stride(1) == width) for t in (q, k, v)))
    out = q.new_empty((batch, queries, heads, width))
    _short_attention(
        (cdiv(queries, _QUERIES), heads, batch),
        q, k, v, out, *(t.stride(axis) for t in (q, k, v) for axis in (0, 2)), heads, queries, k.shape[2], width,
        (width**-0.5 if scale is None else scale) * math.log2(math.e),
        PADDED=max(32, power_of_two(width)), QUERIES=_QUERIES, KEYS=_KEYS, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out.transpose(1, 2)
