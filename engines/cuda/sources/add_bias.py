"""Fuses a convolution's bias, the residual add and a leaky ReLU."""

import triton.language as tl

from .declare import FLOATS, Float, Int, Tensor, Width, kernel, variants


@kernel(variants(T=FLOATS, ROWS=32, COLUMNS=64))
def add_bias(
    x: Tensor, bias: Tensor, residual: Tensor, residual_bias: Tensor, out: Tensor, rows: Int, channels: Width,
    has_residual: Int, has_residual_bias: Int, slope: Float, gain: Float, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(channels, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    at = row[:, None] * channels + column[None, :]
    inside = (row[:, None] < rows) & (column[None, :] < channels)
    offset = tl.load(bias + column, column < channels).to(tl.float32) * gain
    offset += tl.load(residual_bias + column, (column < channels) & (has_residual_bias != 0), 0.0).to(tl.float32)
    total = tl.load(x + at, inside).to(tl.float32) * gain + offset[None, :]
    total += tl.load(residual + at, inside & (has_residual != 0), 0.0).to(tl.float32)
    tl.store(out + at, tl.where(total < 0, tl.where(slope == 0, 0.0, total * slope), total), inside)
