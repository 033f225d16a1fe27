"""Fuses a gated residual add and the following modulated norm (adaLN)."""

import triton
import triton.language as tl

from .declare import FLOATS, Float, Int, Stride, Tensor, Width, kernel, variants


@triton.jit
def channels(start, column, inside):
    return tl.load(start + column, inside, 0.0).to(tl.float32)


@kernel(
    *(
        variants(T=FLOATS, UPDATES=updates, MODULATES=modulates, WIDTH=width, num_warps=width // 512)
        for updates, modulates in ((True, True), (True, False), (False, True))
        for width in (512, 1024, 2048, 4096, 8192)
    )
)
def modulate(
    x: Tensor, x_image: Stride, x_token: Stride, update: Tensor, update_image: Stride, update_token: Stride,
    gate: Tensor, gate_image: Stride, update_gamma: Tensor, update_eps: Float, gamma: Tensor, eps: Float, offset: Float,
    scale: Tensor, scale_image: Stride, shift: Tensor, shift_image: Stride, total: Tensor, out: Tensor,
    tokens: Int, width: Width, has_update_gamma: Int, is_centred: Int, has_gamma: Int, has_shift: Int,
    UPDATES: tl.constexpr, MODULATES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, image, column = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    inside, at = column < width, (image * tokens + token) * width + column
    value = channels(x + image * x_image + token * x_token, column, inside)
    if UPDATES:
        term = channels(update + image * update_image + token * update_token, column, inside)
        if has_update_gamma != 0:
            term *= tl.rsqrt(tl.sum(term * term, 0) / width + update_eps) * channels(update_gamma, column, inside)
        value += term * channels(gate + image * gate_image, column, inside)
        tl.store(total + at, value, inside)
    if MODULATES:
        if is_centred != 0:
            value = tl.where(inside, value - tl.sum(value, 0) / width, 0.0)
        value *= tl.rsqrt(tl.sum(value * value, 0) / width + eps)
        if has_gamma != 0:
            value *= channels(gamma, column, inside)
        value *= offset + channels(scale + image * scale_image, column, inside)
        value += channels(shift + image * shift_image, column, inside & (has_shift != 0))
        tl.store(out + at, value, inside)
