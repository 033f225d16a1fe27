"""Fuses the per-head RMSNorm, the concatenation of text and image tokens, and RoPE."""

import triton.language as tl

from .declare import FLOATS, HALF, Float, Int, Other, Stride, Tensor, Width, kernel, variants

_PADDED = (32, 64, 128, 256)


@kernel(
    *(variants(T=kind, U=kind, ROTATES=(False, True), PADDED=_PADDED, HEADS=8) for kind in FLOATS),
    variants(T=HALF, U="fp32", ROTATES=True, PADDED=_PADDED, HEADS=8),
)
def join_heads(
    x: Tensor, x_image: Stride, x_token: Stride, x_head: Stride, gamma: Tensor, has_gamma: Int, eps: Float,
    rotations: Other, rotations_image: Stride, out: Tensor, first: Int, tokens: Int, heads: Int, width: Width,
    ROTATES: tl.constexpr, PADDED: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    token, image = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    head, lane = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, PADDED)[None, :]
    inside = (head < heads) & (lane < width)
    value = tl.load(x + image * x_image + token * x_token + head.to(tl.int64) * x_head + lane, inside, 0.0)
    value = value.to(tl.float32)
    weight = tl.load(gamma + lane, (lane < width) & (has_gamma != 0), 1.0).to(tl.float32)
    if has_gamma != 0:
        value *= tl.rsqrt(tl.sum(value * value, 1) / width + eps)[:, None] * weight
    if ROTATES:
        pair = tl.arange(0, PADDED // 2)[None, :]
        matrix, present = (
            rotations + image * rotations_image + (first + token) * 2 * width + 4 * pair,
            pair < width // 2,
        )
        even, odd = tl.split(tl.reshape(value, (HEADS, PADDED // 2, 2)))
        upper = even * tl.load(matrix, present, 0.0) + odd * tl.load(matrix + 1, present, 0.0)
        lower = even * tl.load(matrix + 2, present, 0.0) + odd * tl.load(matrix + 3, present, 0.0)
        value = tl.reshape(tl.join(upper, lower), (HEADS, PADDED))
    tl.store(out + ((image * tokens + first + token) * heads + head) * width + lane, value, inside)
