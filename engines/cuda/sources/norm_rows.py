"""Fuses a residual add and LayerNorm.

A row is held in two vectors, of `WIDTH` and `WIDTH / 4` channels, which Stable Diffusion's hidden sizes fill exactly.
"""

import triton
import triton.language as tl

from .declare import FLOATS, FP8, HALF, Channels, Float, Int, Other, Tensor, kernel, variants

Scale = tl.constexpr("*{S}")


@triton.jit
def _summed(x, residual, total, column, width, has_residual):
    value = tl.load(x + column, column < width, 0.0).to(tl.float32)
    value += tl.load(residual + column, (column < width) & (has_residual != 0), 0.0).to(tl.float32)
    tl.store(total + column, value, (column < width) & (has_residual != 0))
    return value


@triton.jit
def _store(out, normal, gamma, beta, fp8_scale, column, width):
    scale, offset = tl.load(gamma + column, column < width), tl.load(beta + column, column < width)
    normal = normal * scale.to(tl.float32) + offset.to(tl.float32)
    if out.dtype.element_ty.is_fp8():
        normal *= 1.0 / tl.load(fp8_scale)
    tl.store(out + column, normal, column < width)


@kernel(
    *(
        variants(T=kind, U=out, S="fp32" if out == FP8 else kind, WIDTH=width, num_warps=max(1, width // 1024))
        for kind, out in [*zip(FLOATS, FLOATS, strict=True), *((half, FP8) for half in HALF)]
        for width in (256, 512, 1024, 2048, 4096, 8192)
    )
)
def norm_rows(
    x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, total: Tensor, out: Other, fp8_scale: Scale,
    width: Channels, has_residual: Int, eps: Float, WIDTH: tl.constexpr,
):  # fmt: skip
    row, left, right = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), WIDTH + tl.arange(0, WIDTH // 4)
    x, residual, total, out = x + row * width, residual + row * width, total + row * width, out + row * width
    first = _summed(x, residual, total, left, width, has_residual)
    second = _summed(x, residual, total, right, width, has_residual)
    mean = (tl.sum(first, 0) + tl.sum(second, 0)) / width
    first, second = tl.where(left < width, first - mean, 0.0), tl.where(right < width, second - mean, 0.0)
    factor = tl.rsqrt((tl.sum(first * first, 0) + tl.sum(second * second, 0)) / width + eps)
    _store(out, first * factor, gamma, beta, fp8_scale, left, width)
    _store(out, second * factor, gamma, beta, fp8_scale, right, width)
