"""Fuses a bias add, a norm over each pixel's channels and a SiLU, in channels last."""

import torch
from torch import Tensor

from .launch import Kernel, cdiv, pixels, power_of_two, require

_TILE, _MAX_CHANNELS = 4096, 2048
_norm_channels = Kernel("norm_channels")


def norm_channels(x: Tensor, bias: Tensor | None, gamma: Tensor, factor: float, eps: float, silu: bool) -> Tensor:
    return _norm(x, bias, gamma, silu, factor, 0.0, eps)


def norm_pixels(x: Tensor, bias: Tensor | None, eps: float, silu: bool) -> Tensor:
    return _norm(x, bias, None, silu, x.shape[1] ** 0.5, x.shape[1] * eps, 0.0)


def _norm(
    x: Tensor, bias: Tensor | None, gamma: Tensor | None, silu: bool, factor: float, added: float, least: float
) -> Tensor:
    """Launches the norm, which divides each pixel by `max(sqrt(sum(x**2) + added), least)`."""
    channels = x.shape[1]
    require(channels <= _MAX_CHANNELS, "there are too many channels")
    require(
        all(each is None or each.numel() == channels for each in (bias, gamma)),
        "the bias or the norm's weight has another shape",
    )
    x, rows, columns = pixels(x), x.numel() // channels, max(32, power_of_two(channels))
    out = torch.empty_like(x)
    _norm_channels(
        (cdiv(rows, _TILE // columns), 1, 1),
        x, x if bias is None else bias.contiguous(), x if gamma is None else gamma.contiguous(), out, rows, channels,
        int(bias is not None), int(gamma is not None), float(factor), float(added), float(least), int(silu),
        ROWS=_TILE // columns, COLUMNS=columns,
    )  # fmt: skip
    return out
