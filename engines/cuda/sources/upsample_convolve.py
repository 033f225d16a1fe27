"""Interleaves the four sub-pixel phases of a convolution of a 2x upsampled image, and adds the bias."""

import triton.language as tl

from .declare import FLOATS, Int, Tensor, Width, kernel, variants


@kernel(variants(T=FLOATS, ROWS=32, COLUMNS=64))
def interleave(
    parts: Tensor, bias: Tensor, out: Tensor, rows: Int, height: Int, width: Int, channels: Width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(channels, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row[:, None] < rows) & (column < channels)
    line, x = row // (2 * width), row % (2 * width)
    image, y = line // (2 * height), line % (2 * height)
    pixel = (image * (height + 1) + (y + 1) // 2) * (width + 1) + (x + 1) // 2
    source = pixel.to(tl.int64) * 4 + y % 2 * 2 + x % 2
    value = tl.load(parts + source[:, None] * channels + column, inside).to(tl.float32)
    value += tl.load(bias + column, column < channels).to(tl.float32)
    tl.store(out + row[:, None].to(tl.int64) * channels + column, value, inside)
