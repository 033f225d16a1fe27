"""Long-sequence attention for Hopper, whose tensor cores torch's flash attention leaves half idle."""

import triton
import triton.language as tl

from .declare import HALF, Float, Int, kernel, variants

Queries = tl.constexpr("tensordesc<{T}[1,1,{QUERIES},{HEAD_DIM}]>")
Keys = tl.constexpr("tensordesc<{T}[1,1,{KEYS},{HEAD_DIM}]>")


@triton.jit
def _attend(
    query, k, v, image, head, start, keys, scale, row_max, row_sum, total, KEYS: tl.constexpr, LAST: tl.constexpr
):
    score = tl.dot(query, k.load([image, head, start, 0]).reshape(KEYS, query.shape[1]).T)
    if LAST:
        score = tl.where(start + tl.arange(0, KEYS)[None, :] < keys, score, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(score, 1) * scale)
    probs, alpha = tl.exp2(score * scale - new_max[:, None]), tl.exp2(row_max - new_max)
    value = v.load([image, head, start, 0]).reshape(KEYS, query.shape[1])
    return new_max, row_sum * alpha + tl.sum(probs, 1), tl.dot(probs.to(value.dtype), value, total * alpha[:, None])


@kernel(
    variants(T=HALF, HEAD_DIM=64, QUERIES=64, KEYS=128, num_warps=4, num_stages=2),
    variants(T=HALF, HEAD_DIM=128, QUERIES=64, KEYS=64, num_warps=4, num_stages=3),
    targets=(90,),
)
def long_attention(
    q: Queries, k: Keys, v: Keys, out: Queries, keys: Int, scale: Float,
    HEAD_DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    top, head, image = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    query = q.load([image, head, top, 0]).reshape(QUERIES, HEAD_DIM)
    row_max = tl.full((QUERIES,), -float("inf"), tl.float32)
    row_sum = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, HEAD_DIM), tl.float32)
    whole = keys // KEYS * KEYS
    for start in tl.range(0, whole, KEYS):
        row_max, row_sum, total = _attend(
            query, k, v, image, head, start, keys, scale, row_max, row_sum, total, KEYS, False
        )
    if whole < keys:
        row_max, row_sum, total = _attend(
            query, k, v, image, head, whole, keys, scale, row_max, row_sum, total, KEYS, True
        )
    out.store([image, head, top, 0], (total * (1.0 / row_sum)[:, None]).to(out.dtype).reshape(1, 1, QUERIES, HEAD_DIM))
