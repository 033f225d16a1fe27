"""A norm over each pixel's channels, in channels last, with the bias before it and the SiLU after it."""

import torch
import triton.language as tl
from torch import Tensor

from .launch import cdiv, kernel, pixels, power_of_two, require

_TILE, _WIDEST = 4096, 2048


@kernel("rows", "has_bias", "silu")
def _norm_channels(
    x, bias, gamma, out, rows, channels, has_bias, factor, eps, silu, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < channels), row * channels + column
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    value += tl.load(bias + column, (column < channels) & (has_bias != 0), 0.0).to(tl.float32)
    value *= (factor / tl.maximum(tl.sqrt(tl.sum(value * value, 1)), eps))[:, None]
    value *= tl.load(gamma + column, column < channels, 0.0).to(tl.float32)
    if silu != 0:
        value = tl.fdiv(value, 1.0 + tl.exp(-value))
    tl.store(out + at, value, inside)


def norm_channels(x: Tensor, bias: Tensor | None, gamma: Tensor, factor: float, eps: float, silu: bool) -> Tensor:
    channels = x.shape[1]
    require(gamma.numel() == channels <= _WIDEST and (bias is None or len(bias) == channels))
    x, rows, columns = pixels(x), x.numel() // channels, power_of_two(channels)
    out = torch.empty_like(x)
    _norm_channels(
        (cdiv(rows, _TILE // columns), 1, 1),
        x, x if bias is None else bias.contiguous(), gamma.contiguous(), out, rows, channels, int(bias is not None),
        float(factor), float(eps), int(silu), ROWS=_TILE // columns, COLUMNS=columns,
    )  # fmt: skip
    return out
