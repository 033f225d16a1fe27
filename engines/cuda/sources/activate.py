"""Fuses an activation, its gate multiply and the following concatenation."""

import triton
import triton.language as tl

from .declare import FLOATS, Stride, Tensor, Width, kernel, variants


@triton.jit
def reciprocal(x):
    """Computes 1 / x for x >= 1. A division takes twice the instructions, to handle tiny and huge divisors."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def sigmoid(x):
    return reciprocal(1.0 + tl.exp2(-1.4426950408889634 * x))


@kernel(variants(T=FLOATS, GELU=(False, True), GATED=(False, True), COLUMNS=1024))
def activate(
    before: Tensor, before_image: Stride, before_token: Stride, x: Tensor, x_image: Stride, x_token: Stride,
    factor: Tensor, factor_image: Stride, factor_token: Stride, out: Tensor, out_image: Stride, out_token: Stride,
    copied: Width, width: Width, GELU: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, image = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    out += image * out_image + token * out_token
    part = tl.program_id(1) - tl.cdiv(copied, COLUMNS)
    if part < 0:
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        kept = tl.load(before + image * before_image + token * before_token + column, column < copied)
        tl.store(out + column, kept, column < copied)
    else:
        column = part * COLUMNS + tl.arange(0, COLUMNS)
        value = tl.load(x + image * x_image + token * x_token + column, column < width, 0.0).to(tl.float32)
        # Half of 1 + tanh(z) is the sigmoid of 2z.
        exponent = 1.5957691216057308 * (value + 0.044715 * value * value * value) if GELU else value
        value *= sigmoid(exponent)
        if GATED:
            value *= tl.load(factor + image * factor_image + token * factor_token + column, column < width, 0.0)
        tl.store(out + copied + column, value, column < width)
