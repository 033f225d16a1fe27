"""Nearest-neighbour doubling in channels last: each pixel is read once and written four times."""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from .launch import cdiv, kernel, pixels, require

_ROWS, _COLUMNS = 16, 64


@kernel("rows", "width")
def _upsample(x, out, rows, width, channels, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.cdiv(channels, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row[:, None] < rows) & (column < channels)
    value = tl.load(x + row[:, None].to(tl.int64) * channels + column, inside)
    corner = (row // width).to(tl.int64) * 4 * width + row % width * 2
    for quarter in tl.static_range(4):
        tl.store(out + (corner + quarter // 2 * 2 * width + quarter % 2)[:, None] * channels + column, value, inside)


def upsample(x: Tensor, size: Sequence[int] | None) -> Tensor:
    batch, channels, height, width = x.shape
    rows = batch * height * width
    require(channels % 16 == 0 and rows < 2**30 and (size is None or tuple(size) == (2 * height, 2 * width)))
    out = torch.empty(
        (batch, channels, 2 * height, 2 * width), dtype=x.dtype, device=x.device, memory_format=torch.channels_last
    )
    grid = (cdiv(rows, _ROWS) * cdiv(channels, _COLUMNS), 1, 1)
    _upsample(grid, pixels(x), out, rows, width, channels, ROWS=_ROWS, COLUMNS=_COLUMNS)
    return out
