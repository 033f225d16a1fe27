"""Fuses a gate `sigmoid(x) - offset` with its multiplication by `x + residual`."""

import torch
from torch import Tensor

from .launch import Kernel, cdiv, pixels, require

_BLOCK = 1024
_sigmoid_gate = Kernel("sigmoid_gate")


def sigmoid_gate(x: Tensor, residual: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    require(residual.shape == x.shape, "the residual's shape differs from the input's")
    x = pixels(x)
    gates, out = torch.empty_like(x), torch.empty_like(x)
    _sigmoid_gate((cdiv(x.numel(), _BLOCK), 1, 1), x, pixels(residual), gates, out, x.numel(), offset, BLOCK=_BLOCK)
    return gates, out
