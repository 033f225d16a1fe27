"""cuDNN's convolution in channels last, which spares it a transpose on each side."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .launch import pixels


def convolve(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    return F.conv2d(pixels(x), pixels(weight), None, *geometry)
