"""Converts the operands of a GEMM or a convolution to fp16, scaled by powers of two so that no bit is lost."""

import triton
import triton.language as tl

from .declare import Float, Floats, Halves, Int, Stride, Tensor, Width, kernel, variants


@triton.jit
def power_of_two_above(x):
    """Returns the next power of two above a non-negative `x`, clamped to between 2**-100 and 2**100."""
    exponent = tl.minimum(tl.maximum((x.to(tl.int32, bitcast=True) >> 23) + 1, 27), 227)
    return (exponent << 23).to(tl.float32, bitcast=True)


@kernel(variants(T="bf16", ROWS=4, COLUMNS=512), targets=(80,))
def rows_to_half(
    x: Tensor, stride: Stride, out: Halves, scales: Floats, rows: Int, width: Width, largest: Float,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Converts a matrix to fp16, with a per-row scale that brings the magnitudes below `largest`."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    lane, is_row = tl.arange(0, COLUMNS)[None, :], (row < rows)[:, None]
    x, out = x + row[:, None] * stride, out + row[:, None] * width
    peaks = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, width, COLUMNS, loop_unroll_factor=2):
        peaks = tl.maximum(
            peaks, tl.abs(tl.load(x + start + lane, is_row & (start + lane < width), 0.0).to(tl.float32))
        )
    scale = power_of_two_above(tl.max(peaks, 1)) / largest
    tl.store(scales + row, scale, row < rows)
    factor = (1.0 / scale)[:, None]
    for start in tl.range(0, width, COLUMNS, loop_unroll_factor=2):
        inside = is_row & (start + lane < width)
        tl.store(out + start + lane, tl.load(x + start + lane, inside).to(tl.float32) * factor, inside)


@kernel(variants(T="bf16", BLOCK=4096), targets=(80,))
def peaks_of(x: Tensor, peaks: Floats, size: Stride, BLOCK: tl.constexpr):
    """Stores the largest finite magnitude in each program's part of `x`."""
    peak = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK).to(tl.int32), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        magnitude = tl.abs(tl.load(x + at, at < size, 0.0).to(tl.float32))
        peak = tl.where((magnitude > peak) & (magnitude < float("inf")), magnitude, peak)
    tl.store(peaks + tl.program_id(0), tl.max(peak, 0))


@kernel(variants(T="bf16", BLOCK=8192, PEAKS=512), targets=(80,))
def images_to_half(
    x: Tensor, stride: Stride, peaks: Floats, out: Halves, scale: Floats, size: Stride, count: Int, largest: Float,
    BLOCK: tl.constexpr, PEAKS: tl.constexpr,
):  # fmt: skip
    """Converts `size` values of each image. One scale serves all, because a convolution sums over neighbours."""
    image, at = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + image * stride + at, at < size).to(tl.float32)
    peak = tl.zeros((PEAKS,), tl.float32)
    for start in range(0, count, PEAKS):
        peak = tl.maximum(peak, tl.load(peaks + start + tl.arange(0, PEAKS), start + tl.arange(0, PEAKS) < count, 0.0))
    unit = power_of_two_above(tl.max(peak, 0)) / largest
    tl.store(out + image * size + at, value * (1.0 / unit), at < size)
    if tl.program_id(0) == 0:
        tl.store(scale, unit)
