"""Runs cuDNN's convolution in channels last, which avoids a transpose of the input and of the output."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .launch import pixels


def convolve(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    if x.ndim == 5:
        return _convolve_video(pixels(x), weight, *geometry)
    return F.conv2d(pixels(x), pixels(weight), None, *geometry)


def _convolve_video(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> Tensor:
    """Convolves a video. With a temporal kernel size of 1, the frames run as a 2D batch, where cuDNN is fastest."""
    if weight.shape[2] > 1 or stride[0] > 1 or padding[0]:
        return F.conv3d(x, pixels(weight), None, stride, padding, dilation, groups)
    frames = convolve(x.transpose(1, 2).flatten(0, 1), weight[:, :, 0], stride[1:], padding[1:], dilation[1:], groups)
    return frames.unflatten(0, (len(x), -1)).transpose(1, 2)
