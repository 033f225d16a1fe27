"""Fuses RoPE with the preceding RMSNorm, which is over each head or over all of a token's heads."""

import triton
import triton.language as tl

from .declare import FLOATS, HALF, Float, Int, Other, Stride, Tensor, Width, kernel, variants
from .modulate import channels

_HEADS = tl.constexpr(8)
_SHAPES = {"IN_HALVES": (False, True), "PADDED": (64, 128)}


@triton.jit
def _rotated(first, second, table, pairs, is_head):
    lane = tl.arange(0, 4 * first.shape[1])[None, :]
    matrices = channels(table, lane, is_head & (lane < 4 * pairs)).reshape(_HEADS, first.shape[1], 2, 2)
    for_first, for_second = matrices.split()
    return for_first * first[:, :, None] + for_second * second[:, :, None]


@kernel(*(variants(T=kind, U=kind, **_SHAPES) for kind in FLOATS), variants(T=HALF, U="fp32", **_SHAPES))
def rotate(
    x: Tensor, x_image: Stride, x_token: Stride, x_head: Stride, gamma: Tensor, gamma_head: Stride, eps: Float,
    table: Other, table_image: Stride, table_token: Stride, table_head: Stride, out: Tensor,
    tokens: Int, heads: Int, width: Width, pairs: Width, IN_HALVES: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Normalises and rotates one token. The heads are normalised together if each has its own slice of `gamma`."""
    token, image, lane = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, PADDED)[None, :]
    x, table = x + image * x_image + token * x_token, table + image * table_image + token * table_token
    out += (image * tokens + token) * heads * width
    squares = tl.zeros((_HEADS, PADDED), tl.float32)
    for start in range(0, heads if gamma_head != 0 else 0, _HEADS):
        head = start + tl.arange(0, _HEADS)[:, None]
        value = channels(x + head * x_head, lane, (head < heads) & (lane < width))
        squares += value * value
    mean = tl.sum(squares) / (heads * width)
    for start in range(0, heads, _HEADS):
        head = start + tl.arange(0, _HEADS)[:, None]
        source, weights, target = x + head * x_head, gamma + head * gamma_head, out + head * width
        inside = (head < heads) & (lane < width)
        value = channels(source, lane, inside)
        factor = tl.rsqrt(tl.where(gamma_head != 0, mean, tl.sum(value * value, 1) / width) + eps)[:, None]
        value *= factor * channels(weights, lane, inside)
        if IN_HALVES:
            pair = tl.arange(0, PADDED // 2)[None, :]
            turns = (head < heads) & (pair < pairs)
            first = factor * channels(source, pair, turns) * channels(weights, pair, turns)
            second = factor * channels(source + pairs, pair, turns) * channels(weights + pairs, pair, turns)
            first, second = _rotated(first, second, table + head * table_head, pairs, head < heads).split()
            tl.store(target + pair, first, turns)
            tl.store(target + pairs + pair, second, turns)
            tl.store(target + lane, value, inside & (lane >= 2 * pairs))
        else:
            first, second = value.reshape(_HEADS, PADDED // 2, 2).split()
            turned = _rotated(first, second, table + head * table_head, pairs, head < heads).reshape(_HEADS, PADDED)
            tl.store(target + lane, tl.where(lane < 2 * pairs, turned, value), inside)
