"""A causal convolution of a video that arrives in parts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import launch
from .convolve import convolve
from .launch import pixels, require


def convolve_frames(
    blank: int, parts: Sequence[Tensor], weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    (batch, channels, _, *sides), length = parts[0].shape, blank + sum(part.shape[2] for part in parts)
    require(all((*part.shape[:2], *part.shape[3:]) == (batch, channels, *sides) for part in parts))
    is_plain = stride[0] == dilation[0] == groups == 1 and not padding[0] and length >= weight.shape[2]
    if is_plain and channels % 64 and launch.hopper_cores():
        return _frame_by_frame(blank, parts, weight, stride[1:], padding[1:], dilation[1:])
    return convolve(_joined(blank, parts), weight, stride, padding, dilation, groups)


def _joined(blank: int, parts: Sequence[Tensor]) -> Tensor:
    """torch's `cat` leaves channels last unless every part is, and zeros are not."""
    (batch, channels, _, *sides), lengths = parts[0].shape, [blank, *(part.shape[2] for part in parts)]
    out = parts[0].new_empty((batch, sum(lengths), *sides, channels)).movedim(-1, 1)
    zeros, *places = out.split(lengths, 2)
    zeros.zero_()
    for place, part in zip(places, parts, strict=True):
        place.copy_(part)
    return out


def _frame_by_frame(blank: int, parts: Sequence[Tensor], weight: Tensor, *geometry: Any) -> Tensor:
    """The frames that one result sees become the channels of an image.

    On a Hopper, cuDNN convolves a video of 96 channels at less than half its rate for an image, or for 192 channels.
    """
    frames = [frame for part in parts for frame in pixels(part).movedim(1, -1).unbind(1)]
    frames = [torch.zeros_like(frames[0])] * blank + frames if blank else frames
    depth, weight = weight.shape[2], weight.permute(0, 3, 4, 2, 1).flatten(3).movedim(-1, 1)
    results = [
        convolve(torch.cat(frames[first : first + depth], -1).movedim(-1, 1), weight, *geometry).movedim(1, -1)
        for first in range(len(frames) - depth + 1)
    ]
    return torch.stack(results, 1).movedim(-1, 1)
