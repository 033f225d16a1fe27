"""Attention over a prompt's few tokens, where the library kernels spend their time starting up."""

import triton.language as tl

from .declare import HALF, Float, Int, Stride, Tensor, Width, kernel, variants


@kernel(variants(T=HALF, PADDED=(32, 64, 128, 256), QUERIES=64, KEYS=32, num_warps=4, num_stages=2), targets=(80, 90))
def short_attention(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, q_batch: Stride, q_token: Width, k_batch: Stride, k_token: Width,
    v_batch: Stride, v_token: Width, heads: Int, queries: Int, keys: Int, width: Width, scale: Float,
    PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(2).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    lane = tl.arange(0, PADDED)
    column = (tl.program_id(1) * width + lane)[None, :]
    inside = (row[:, None] < queries) & (lane[None, :] < width)
    query = tl.load(q + image * q_batch + row[:, None] * q_token + column, inside, 0.0)

    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, PADDED), tl.float32)
    for start in range(0, keys, KEYS):
        token = start + tl.arange(0, KEYS)
        present = (token[:, None] < keys) & (lane[None, :] < width)
        key = tl.load(k + image * k_batch + token[:, None] * k_token + column, present, 0.0)
        value = tl.load(v + image * v_batch + token[:, None] * v_token + column, present, 0.0)
        score = tl.where(token[None, :] < keys, tl.dot(query, key.T) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        share, fade = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = tl.dot(share.to(value.dtype), value, total * fade[:, None])
        mass = mass * fade + tl.sum(share, 1)
        peak = new_peak
    tl.store(out + (image * queries + row[:, None]) * heads * width + column, total * (1.0 / mass)[:, None], inside)
