"""A residual sum and its LayerNorm in one pass."""

import triton.language as tl

from .declare import FLOATS, FP8, HALF, Float, Int, Other, Tensor, Width, kernel, variants

Scale = tl.constexpr("*{S}")


@kernel(
    *(
        variants(T=kind, U=out, S="fp32" if out == FP8 else kind, WIDTH=width, num_warps=width // 512)
        for kind, out in [*zip(FLOATS, FLOATS, strict=True), *((half, FP8) for half in HALF)]
        for width in (512, 1024, 2048, 4096, 8192)
    )
)
def norm_rows(
    x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, total: Tensor, out: Other, fp8_scale: Scale,
    width: Width, has_residual: Int, eps: Float, WIDTH: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, WIDTH)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    summed = inside & (has_residual != 0)
    value = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, summed, 0.0).to(tl.float32)
    scale, offset = tl.load(gamma + column, inside), tl.load(beta + column, inside)
    tl.store(total + at, value, summed)
    centred = tl.where(inside, value - tl.sum(value, 0) / width, 0.0)
    normal = centred * tl.rsqrt(tl.sum(centred * centred, 0) / width + eps)
    normal = normal * scale.to(tl.float32) + offset.to(tl.float32)
    if out.dtype.element_ty.is_fp8():
        normal *= 1.0 / tl.load(fp8_scale)
    tl.store(out + at, normal, inside)
