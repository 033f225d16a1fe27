"""A norm over each pixel's channels, in channels last, with the bias before it and the SiLU after it."""

import torch
from torch import Tensor

from .launch import Kernel, cdiv, pixels, power_of_two, require

_TILE, _WIDEST = 4096, 2048
_norm_channels = Kernel("norm_channels")


def norm_channels(x: Tensor, bias: Tensor | None, gamma: Tensor, factor: float, eps: float, silu: bool) -> Tensor:
    channels = x.shape[1]
    require(gamma.numel() == channels <= _WIDEST and (bias is None or len(bias) == channels))
    x, rows, columns = pixels(x), x.numel() // channels, max(32, power_of_two(channels))
    out = torch.empty_like(x)
    _norm_channels(
        (cdiv(rows, _TILE // columns), 1, 1),
        x, x if bias is None else bias.contiguous(), gamma.contiguous(), out, rows, channels, int(bias is not None),
        float(factor), float(eps), int(silu), ROWS=_TILE // columns, COLUMNS=columns,
    )  # fmt: skip
    return out
