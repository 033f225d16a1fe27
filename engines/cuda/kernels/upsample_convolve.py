"""Nearest-neighbour doubling followed by a 3x3 convolution, in four ninths of the arithmetic.

Each of the four pixels that one pixel becomes sees only 2x2 different pixels. So one 2x2 convolution of the small
picture, with four times the channels, gives four parts, and the kernel interleaves those and adds the bias:

    out[y, x] = parts[y % 2, x % 2][(y + 1) // 2, (x + 1) // 2] + bias
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from .add_bias import add_bias
from .convolve import convolve
from .launch import cdiv, kernel, require

_ROWS, _COLUMNS = 32, 64


@kernel("rows", "height", "width")
def _interleave(parts, bias, out, rows, height, width, channels, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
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


def upsample_convolve(x: Tensor, size: Sequence[int] | None, weight: Tensor, quarters: Tensor, bias: Tensor) -> Tensor:
    (batch, _, height, width), channels = x.shape, len(weight)
    rows = 4 * batch * height * width
    require(channels % 16 == 0 and rows < 2**30)
    if size is not None and tuple(size) != (2 * height, 2 * width):
        return add_bias(convolve(F.interpolate(x, size, mode="nearest"), weight, 1, 1), bias, None, None)
    parts = convolve(x, quarters, 1, 1).contiguous(memory_format=torch.channels_last)
    out = torch.empty(
        (batch, channels, 2 * height, 2 * width), dtype=x.dtype, device=x.device, memory_format=torch.channels_last
    )
    grid = (cdiv(rows, _ROWS) * cdiv(channels, _COLUMNS), 1, 1)
    _interleave(grid, parts, bias.contiguous(), out, rows, height, width, channels, ROWS=_ROWS, COLUMNS=_COLUMNS)
    return out
