"""Flash attention in fp32 for short windows, which adds a position bias and a window's mask as it goes.

Each matmul is three TF32 passes over split operands, as in torch's own fp32 attention, and so keeps fp32's precision.
"""

import triton
import triton.language as tl

from .declare import Float, Floats, Int, Width, kernel, variants

_QUERIES, _KEYS, _LOG2_E = tl.constexpr(64), tl.constexpr(32), tl.constexpr(1.4426950408889634)


@triton.jit
def _tokens(x, token, stride, count, lane, width):
    return tl.load(x + token[:, None] * stride + lane, (token[:, None] < count) & (lane < width), 0.0)


@triton.jit
def _split(x):
    """Returns the leading 11 significant bits of `x`, and the rest."""
    high = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _dot(a, b):
    a_high, a_low = _split(a)
    b_high, b_low = _split(b)
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@kernel(variants(PADDED=32, num_stages=1), targets=(80,))
def window_attention(
    q: Floats, q_window: Int, q_head: Int, q_token: Int, k: Floats, k_window: Int, k_head: Int, k_token: Int,
    v: Floats, v_window: Int, v_head: Int, v_token: Int, bias: Floats, mask: Floats, out: Floats, masks: Int,
    heads: Int, queries: Int, keys: Width, width: Int, scale: Float, PADDED: tl.constexpr,
):  # fmt: skip
    """Computes one tile of queries. `masks` is the number of windows in an image, or 0 for no mask."""
    tiles, lane = tl.cdiv(queries, _QUERIES), tl.arange(0, PADDED)[None, :]
    head, window = tl.program_id(0) // tiles % heads, (tl.program_id(0) // tiles // heads).to(tl.int64)
    row = tl.program_id(0) % tiles * _QUERIES + tl.arange(0, _QUERIES)
    query = _tokens(q + window * q_window + head * q_head, row, q_token, queries, lane, width) * scale
    k, v = k + window * k_window + head * k_head, v + window * v_window + head * v_head
    line = tl.minimum(row, queries - 1)[:, None] * keys
    bias, mask = bias + head * queries * keys + line, mask + window % tl.maximum(masks, 1) * queries * keys + line
    row_max, row_sum = tl.full((_QUERIES,), -3e38, tl.float32), tl.zeros((_QUERIES,), tl.float32)
    total = tl.zeros((_QUERIES, PADDED), tl.float32)
    for start in range(0, keys, _KEYS):
        token = start + tl.arange(0, _KEYS)
        score = _dot(query, _tokens(k, token, k_token, keys, lane, width).T)
        offset = tl.load(bias + token[None, :], token[None, :] < keys, -float("inf"))
        score += offset + tl.load(mask + token[None, :], (token[None, :] < keys) & (masks > 0), 0.0)
        new_max = tl.maximum(row_max, tl.max(score, 1))
        probs, alpha = tl.exp2((score - new_max[:, None]) * _LOG2_E), tl.exp2((row_max - new_max) * _LOG2_E)
        total = total * alpha[:, None] + _dot(probs, _tokens(v, token, v_token, keys, lane, width))
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(probs, 1)
    out += ((window * queries + row[:, None]) * heads + head) * width
    tl.store(out + lane, total / row_sum[:, None], (row[:, None] < queries) & (lane < width))
