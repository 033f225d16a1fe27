"""Quantises to fp8, with a scale computed from the partial absmax values that the previous kernel stored."""

import triton.language as tl

from .declare import FP8, HALF, Float, Floats, Int, Other, Stride, Tensor, kernel, variants


@kernel(variants(T=HALF, U=FP8, BLOCK=8192, PEAKS=256, num_warps=8))
def quantize(
    x: Tensor, peaks: Floats, out: Other, scale: Floats, size: Stride, count: Int, largest: Float,
    BLOCK: tl.constexpr, PEAKS: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < size).to(tl.float32)
    peak = tl.maximum(tl.max(tl.load(peaks + tl.arange(0, PEAKS), tl.arange(0, PEAKS) < count, 0.0), 0), 1e-12)
    tl.store(out + at, value * (largest / peak), at < size)
    if tl.program_id(0) == 0:
        tl.store(scale, peak / largest)
