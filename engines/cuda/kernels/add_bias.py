"""Fuses a convolution's bias, the residual add and a leaky ReLU."""

import torch
from torch import Tensor

from .launch import Kernel, cdiv, pixels, require

_ROWS, _COLUMNS = 32, 64
_add_bias = Kernel("add_bias")


def add_bias(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    residual_bias: Tensor | None,
    slope: float = 1.0,
    gain: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    channels = x.shape[1]
    require(len(bias) == channels, "the bias has another shape")
    require(residual is None or residual.shape == x.shape, "the residual's shape differs from the output's")
    x, bias, rows = pixels(x), bias.contiguous(), x.numel() // channels
    out = torch.empty_like(x) if out is None else out
    _add_bias(
        (cdiv(rows, _ROWS) * cdiv(channels, _COLUMNS), 1, 1),
        x, bias, x if residual is None else pixels(residual),
        bias if residual_bias is None else residual_bias.contiguous(),
        out, rows, channels, int(residual is not None), int(residual_bias is not None), float(slope), float(gain),
        ROWS=_ROWS, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out
