"""A convolution's bias and the block's residual in one pass."""

import torch
import triton.language as tl
from torch import Tensor

from .launch import cdiv, kernel, pixels, require

_ROWS, _COLUMNS = 32, 64


@kernel("rows", "has_residual", "has_residual_bias")
def _add_bias(
    x, bias, residual, residual_bias, out, rows, channels, has_residual, has_residual_bias,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(channels, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    at = row[:, None] * channels + column[None, :]
    inside = (row[:, None] < rows) & (column[None, :] < channels)
    offset = tl.load(bias + column, column < channels).to(tl.float32)
    offset += tl.load(residual_bias + column, (column < channels) & (has_residual_bias != 0), 0.0).to(tl.float32)
    total = tl.load(x + at, inside).to(tl.float32) + offset[None, :]
    total += tl.load(residual + at, inside & (has_residual != 0), 0.0).to(tl.float32)
    tl.store(out + at, total, inside)


def add_bias(
    x: Tensor, bias: Tensor, residual: Tensor | None, residual_bias: Tensor | None, out: Tensor | None = None
) -> Tensor:
    channels = x.shape[1]
    require(channels % 16 == 0 and len(bias) == channels and (residual is None or residual.shape == x.shape))
    x, bias, rows = pixels(x), bias.contiguous(), x.numel() // channels
    out = torch.empty_like(x) if out is None else out
    _add_bias(
        (cdiv(rows, _ROWS) * cdiv(channels, _COLUMNS), 1, 1),
        x, bias, x if residual is None else pixels(residual),
        bias if residual_bias is None else residual_bias.contiguous(),
        out, rows, channels, int(residual is not None), int(residual_bias is not None),
        ROWS=_ROWS, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out
