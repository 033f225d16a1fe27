"""Attention over a picture's many tokens on a Hopper, whose tensor cores torch's flash attention leaves half idle."""

import triton
import triton.language as tl

from .declare import HALF, Float, Int, kernel, variants

Queries = tl.constexpr("tensordesc<{T}[1,1,{QUERIES},{WIDTH}]>")
Keys = tl.constexpr("tensordesc<{T}[1,1,{KEYS},{WIDTH}]>")


@triton.jit
def _attend(query, k, v, image, head, start, keys, scale, peak, mass, total, KEYS: tl.constexpr, LAST: tl.constexpr):
    score = tl.dot(query, k.load([image, head, start, 0]).reshape(KEYS, query.shape[1]).T)
    if LAST:
        score = tl.where(start + tl.arange(0, KEYS)[None, :] < keys, score, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
    share, fade = tl.exp2(score * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    value = v.load([image, head, start, 0]).reshape(KEYS, query.shape[1])
    return new_peak, mass * fade + tl.sum(share, 1), tl.dot(share.to(value.dtype), value, total * fade[:, None])


@kernel(
    variants(T=HALF, WIDTH=64, QUERIES=64, KEYS=128, num_warps=4, num_stages=2),
    variants(T=HALF, WIDTH=128, QUERIES=64, KEYS=64, num_warps=4, num_stages=3),
    targets=(90,),
)
def long_attention(
    q: Queries, k: Keys, v: Keys, out: Queries, keys: Int, scale: Float,
    WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    top, head, image = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    query = q.load([image, head, top, 0]).reshape(QUERIES, WIDTH)
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    whole = keys // KEYS * KEYS
    for start in tl.range(0, whole, KEYS):
        peak, mass, total = _attend(query, k, v, image, head, start, keys, scale, peak, mass, total, KEYS, False)
    if whole < keys:
        peak, mass, total = _attend(query, k, v, image, head, whole, keys, scale, peak, mass, total, KEYS, True)
    out.store([image, head, top, 0], (total * (1.0 / mass)[:, None]).to(out.dtype).reshape(1, 1, QUERIES, WIDTH))
