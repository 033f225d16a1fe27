"""Fuses 2x nearest-neighbour upsampling into the following 3x3 convolution, at four ninths of the FLOPs.

Each 3x3 window of the upsampled image covers only 2x2 source pixels. So one 2x2 convolution of the source image, with
four times the output channels, gives the four sub-pixel phases. The kernel interleaves those and adds the bias:

    out[y, x] = parts[y % 2, x % 2][(y + 1) // 2, (x + 1) // 2] + bias
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .add_bias import add_bias
from .convolve import convolve
from .launch import Kernel, cdiv, require

_ROWS, _COLUMNS = 32, 64
_interleave = Kernel("interleave")


def upsample_convolve(x: Tensor, size: Sequence[int] | None, weight: Tensor, quarters: Tensor, bias: Tensor) -> Tensor:
    (batch, _, height, width), channels = x.shape, len(weight)
    rows = 4 * batch * height * width
    require(channels % 8 == 0, "the channels are not a multiple of 8")
    require(rows < 2**30, "the tensors are too large for 32-bit indices")
    if size is not None and tuple(size) != (2 * height, 2 * width):
        return add_bias(convolve(F.interpolate(x, size, mode="nearest"), weight, 1, 1), bias, None, None)
    parts = convolve(x, quarters, 1, 1).contiguous(memory_format=torch.channels_last)
    out = torch.empty(
        (batch, channels, 2 * height, 2 * width), dtype=x.dtype, device=x.device, memory_format=torch.channels_last
    )
    grid = (cdiv(rows, _ROWS) * cdiv(channels, _COLUMNS), 1, 1)
    _interleave(grid, parts, bias.contiguous(), out, rows, height, width, channels, ROWS=_ROWS, COLUMNS=_COLUMNS)
    return out
