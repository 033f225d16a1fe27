"""Attention over a prompt's few tokens, where the library kernels spend their time starting up."""

import math

import triton.language as tl
from torch import Tensor

from .launch import cdiv, has_fast_dot, kernel, power_of_two, require

_QUERIES, _KEYS = 64, 32


@kernel("heads", "queries", "keys")
def _short_attention(
    q, k, v, out, q_batch, q_token, k_batch, k_token, v_batch, v_token, heads, queries, keys, scale,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(2).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    lane = tl.arange(0, PADDED)
    column = (tl.program_id(1) * WIDTH + lane)[None, :]
    inside = (row[:, None] < queries) & (lane[None, :] < WIDTH)
    query = tl.load(q + image * q_batch + row[:, None] * q_token + column, inside, 0.0)

    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, PADDED), tl.float32)
    for start in range(0, keys, KEYS):
        token = start + tl.arange(0, KEYS)
        present = (token[:, None] < keys) & (lane[None, :] < WIDTH)
        key = tl.load(k + image * k_batch + token[:, None] * k_token + column, present, 0.0)
        value = tl.load(v + image * v_batch + token[:, None] * v_token + column, present, 0.0)
        score = tl.where(token[None, :] < keys, tl.dot(query, key.T) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        share, fade = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(share.to(value.dtype), value, total * fade[:, None])
        mass = mass * fade + tl.sum(share, 1)
        peak = new_peak
    tl.store(out + (image * queries + row[:, None]) * heads * WIDTH + column, total * (1.0 / mass)[:, None], inside)


def short_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    batch, heads, queries, width = q.shape
    require(k.shape[2] > 0 and k.shape == v.shape == (batch, heads, k.shape[2], width))
    require(has_fast_dot(q.dtype) and width <= 160 and width % 8 == 0 and batch < 2**16)
    require(all(t.stride(3) == 1 and (heads == 1 or t.stride(1) == width) for t in (q, k, v)))
    out = q.new_empty((batch, queries, heads, width))
    _short_attention(
        (cdiv(queries, _QUERIES), heads, batch),
        q, k, v, out, *(t.stride(axis) for t in (q, k, v) for axis in (0, 2)), heads, queries, k.shape[2],
        (width**-0.5 if scale is None else scale) * math.log2(math.e),
        WIDTH=width, PADDED=max(16, power_of_two(width)), QUERIES=_QUERIES, KEYS=_KEYS, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out.transpose(1, 2)
