"""GEMMs and convolutions on fp16 operands that accumulate runs of 64 terms in fp16, and the runs in fp32.

A GeForce's tensor cores are rated twice as fast with an fp16 accumulator, and a short run loses little precision.
With a bf16 result, the operands come from `to_half.py`, and the epilogue multiplies by their scales.
"""

import triton
import triton.language as tl

from .declare import HALF, Floats, Halves, Int, Stride, Tensor, Width, kernel, variants
from .geglu import gelu

BLOCK_M, _BAND = tl.constexpr(128), tl.constexpr(8)


def _tiles(T, **settings):
    shapes = ({"BLOCK_N": columns, "num_warps": columns // 16} for columns in (64, 128))
    return [variant for shape in shapes for variant in variants(T=T, num_stages=3, **shape, **settings)]


@triton.jit
def _tile_position(M, across):
    """Returns this program's rows and its tile index along N. Tiles are ordered in bands of rows, for L2 reuse."""
    first, within = tl.program_id(0) // (_BAND * across) * _BAND, tl.program_id(0) % (_BAND * across)
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - first, _BAND)
    return (first + within % height) * BLOCK_M + tl.arange(0, BLOCK_M), within // height


@triton.jit
def _inputs(x, k, window, CONVOLVES: tl.constexpr):
    """Loads one K-tile of the input.

    A convolution's `window` starts with a mask: bits 0 to 2 mark the in-bounds rows, and 3 to 5 the in-bounds columns.
    """
    if CONVOLVES:
        present, channels, span, area, line, frame = window
        later, down, right = k // area, k % area // span, k % span // channels
        needed, offset = (1 << down) | (8 << right), later * frame + down * line + k % span
        terms = tl.load(x + tl.multiple_of(offset, 8), (present & needed == needed)[:, None], 0.0)
    else:
        terms = tl.load(x + k)
    return terms


@triton.jit
def _main_loop(x, weight, K, window, RUN: tl.constexpr, CONVOLVES: tl.constexpr, ONE_RUN: tl.constexpr):
    """Runs the GEMM's main loop. `x` and `weight` point to the first element of each row and each column."""
    x, weight = x[:, None] + tl.arange(0, RUN)[None, :], weight[None, :] + tl.arange(0, RUN)[:, None]
    total = tl.zeros((BLOCK_M, weight.shape[1]), tl.float16 if ONE_RUN else tl.float32)
    for k in range(0, K, RUN):
        if ONE_RUN:
            total = tl.dot(_inputs(x, k, window, CONVOLVES), tl.load(weight + k), total, out_dtype=tl.float16)
        else:
            total += tl.dot(_inputs(x, k, window, CONVOLVES), tl.load(weight + k), out_dtype=tl.float16).to(tl.float32)
    result = total.to(tl.float32)
    # An overflow in any run leaves an Inf or a NaN, and the whole tile is then computed again in fp32.
    if tl.where(tl.abs(tl.sum(result)) < float("inf"), 0, 1):
        result = tl.zeros(result.shape, tl.float32)
        for k in tl.range(0, K, RUN, num_stages=1):
            result = tl.dot(_inputs(x, k, window, CONVOLVES), tl.load(weight + k), result)
    return result


@triton.jit
def _biased(total, bias, column, has_bias):
    return total + tl.load(bias + column, has_bias != 0, 0.0).to(tl.float32)[None, :]


@triton.jit
def _store(out, total, residual, has_residual, row, is_row, column, N):
    at, inside = row[:, None].to(tl.int64) * N + column[None, :], is_row[:, None] & (column[None, :] < N)
    total += tl.load(residual + at, inside & (has_residual != 0), 0.0).to(tl.float32)
    tl.store(out + at, total, inside)


@kernel(_tiles(HALF, GEGLU=(False, True)), targets=(80,))
def two_level_linear(
    x: Halves, x_scales: Floats, first: Halves, second: Halves, third: Halves, weight_scales: Floats, bias: Tensor,
    residual: Tensor, out: Tensor, x_stride: Stride, out_stride: Stride, M: Int, N: Width, K: Width,
    weights: Int, has_bias: Int, has_residual: Int, BLOCK_N: tl.constexpr, GEGLU: tl.constexpr,
):  # fmt: skip
    """Multiplies `x` by up to three weights, whose results lie `out_stride` apart."""
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GEGLU else BLOCK_N
    across = tl.cdiv(N, OUTPUTS)
    row, tile = _tile_position(M, weights * across)
    part, left, lane = tile // across, tile % across * OUTPUTS, tl.arange(0, BLOCK_N)
    # With GEGLU, each value's column lies beside its gate's, so that one thread holds both.
    column = tl.minimum(left + lane // 2, N - 1) + lane % 2 * N if GEGLU else tl.minimum(left + lane, N - 1)
    weight, clamped = tl.where(part == 0, first, tl.where(part == 1, second, third)), tl.minimum(row, M - 1)
    total = _main_loop(x + clamped * x_stride, weight + column * K, K, 0, 64, False, False)
    if out.dtype.element_ty == tl.bfloat16:
        total = total * tl.load(x_scales + clamped)[:, None] * tl.load(weight_scales + part * N + column)[None, :]
    total = _biased(total, bias, column, has_bias)
    if GEGLU:
        value, gate = total.reshape(BLOCK_M, OUTPUTS, 2).split()
        total = value * gelu(gate)
    column = left + tl.arange(0, OUTPUTS)
    _store(out + part * out_stride, total, residual, 0 if GEGLU else has_residual, row, row < M, column, N)


@kernel(_tiles("fp16", RUN=64, ONE_RUN=(False, True)), _tiles("bf16", RUN=(32, 64), ONE_RUN=False), targets=(80,))
def two_level_convolve(
    x: Halves, x_scale: Floats, weight: Halves, weight_scales: Floats, bias: Tensor, residual: Tensor,
    residual_bias: Tensor, out: Tensor, rows: Int, outputs: Width, channels: Width, height: Int, width: Int,
    lines: Int, out_height: Int, out_width: Int, frames: Int, size: Int, stride: Int, above: Int, padding: Int,
    has_bias: Int, has_residual: Int, has_residual_bias: Int,
    BLOCK_N: tl.constexpr, RUN: tl.constexpr, ONE_RUN: tl.constexpr,
):  # fmt: skip
    """Convolves as an implicit GEMM, whose rows are the pixels in `lines` lines of each output image.

    A row's terms are `size` spans of `x`, one on each line of its window, in each of `frames` consecutive images.
    The first window starts `above` lines before the first line of `x`.
    """
    row, tile = _tile_position(rows, tl.cdiv(outputs, BLOCK_N))
    column = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    pixel, clamped = tl.minimum(row, rows - 1), tl.minimum(column, outputs - 1)
    image = pixel // out_width // lines
    top, left = pixel // out_width % lines * stride - above, pixel % out_width * stride - padding
    present = tl.zeros((BLOCK_M,), tl.int32)
    for step in tl.static_range(3):
        present |= tl.where((top + step >= 0) & (top + step < height), 1 << step, 0)
        present |= tl.where((left + step >= 0) & (left + step < width), 8 << step, 0)
    x += ((image.to(tl.int64) * height + top) * width + left) * channels
    area, line = size * size * channels, width * channels
    window = present, channels, size * channels, area, line, height * line
    total = _main_loop(x, weight + clamped * (frames * area), frames * area, window, RUN, True, ONE_RUN)
    if out.dtype.element_ty == tl.bfloat16:
        total = total * tl.load(x_scale) * tl.load(weight_scales + clamped)[None, :]
    total = _biased(_biased(total, bias, clamped, has_bias), residual_bias, clamped, has_residual_bias)
    target = row + row // (lines * out_width) * ((out_height - lines) * out_width)
    _store(out, total, residual, has_residual, target, row < rows, column, outputs)
