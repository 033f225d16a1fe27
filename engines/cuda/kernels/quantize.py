"""Converts to fp8 with the scale that the peaks left by the kernel before call for."""

import torch
import triton.language as tl
from torch import Tensor

from ..fused import FP8, FP8_MAX
from .launch import cdiv, kernel, require

_BLOCK, _PEAKS = 8192, 256


@kernel("count")
def _quantize(x, peaks, out, scale, size, count, largest, BLOCK: tl.constexpr, PEAKS: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < size).to(tl.float32)
    peak = tl.maximum(tl.max(tl.load(peaks + tl.arange(0, PEAKS), tl.arange(0, PEAKS) < count, 0.0), 0), 1e-12)
    tl.store(out + at, value * (largest / peak), at < size)
    if tl.program_id(0) == 0:
        tl.store(scale, peak / largest)


def quantize(x: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    require(len(peaks) <= _PEAKS)
    x = x.contiguous()
    out, scale = torch.empty_like(x, dtype=FP8), peaks.new_empty(())
    grid = (cdiv(x.numel(), _BLOCK), 1, 1)
    _quantize(grid, x, peaks, out, scale, x.numel(), len(peaks), FP8_MAX, BLOCK=_BLOCK, PEAKS=_PEAKS, num_warps=8)
    return out, scale
