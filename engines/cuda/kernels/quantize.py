"""Quantises to fp8, with a scale computed from the partial absmax values that the previous kernel stored."""

import torch
from torch import Tensor

from ..fused import FP8, FP8_MAX
from .launch import Kernel, cdiv, require

_BLOCK, _PEAKS = 8192, 256
_quantize = Kernel("quantize")


def quantize(x: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    require(len(peaks) <= _PEAKS, "there are too many partial maxima")
    x = x.contiguous()
    out, scale = torch.empty_like(x, dtype=FP8), peaks.new_empty(())
    grid = (cdiv(x.numel(), _BLOCK), 1, 1)
    _quantize(grid, x, peaks, out, scale, x.numel(), len(peaks), FP8_MAX, BLOCK=_BLOCK, PEAKS=_PEAKS, num_warps=8)
    return out, scale
