"""Causal 3D convolution and reflection padding of a video that is given as several tensors of frames."""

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
    _require_alike(parts)
    channels, length = parts[0].shape[1], blank + sum(part.shape[2] for part in parts)
    is_plain = stride[0] == dilation[0] == groups == 1 and not padding[0] and length >= weight.shape[2]
    if is_plain and channels % 64 and launch.hopper_sms():
        return _frame_by_frame(blank, parts, weight, stride[1:], padding[1:], dilation[1:])
    return convolve(_joined(blank, parts), weight, stride, padding, dilation, groups)


def mirror_frames(parts: Sequence[Tensor]) -> Tensor:
    _require_alike(parts)
    (batch, channels, _, height, width), lengths = parts[0].shape, [part.shape[2] for part in parts]
    require(min(height, width) > 1, "the frames are too small to reflect")
    out = parts[0].new_empty((batch, sum(lengths), height + 2, width + 2, channels)).movedim(-1, 1)
    for place, part in zip(out[..., 1:-1, 1:-1].split(lengths, 2), parts, strict=True):
        place.copy_(part)
    out[..., 1:-1, 0], out[..., 1:-1, -1] = out[..., 1:-1, 2], out[..., 1:-1, -3]
    out[..., 0, :], out[..., -1, :] = out[..., 2, :], out[..., -3, :]
    return out


def _require_alike(parts: Sequence[Tensor]) -> None:
    require(len({(*part.shape[:2], *part.shape[3:]) for part in parts}) == 1, "the parts differ in shape")


def _joined(blank: int, parts: Sequence[Tensor]) -> Tensor:
    """Concatenates `blank` zero frames and `parts` in channels last.

    `torch.cat` keeps that layout only if every input has it, and the zeros do not.
    """
    (batch, channels, _, *sides), lengths = parts[0].shape, [blank, *(part.shape[2] for part in parts)]
    out = parts[0].new_empty((batch, sum(lengths), *sides, channels)).movedim(-1, 1)
    zeros, *places = out.split(lengths, 2)
    zeros.zero_()
    for place, part in zip(places, parts, strict=True):
        place.copy_(part)
    return out


def _frame_by_frame(blank: int, parts: Sequence[Tensor], weight: Tensor, *geometry: Any) -> Tensor:
    """Computes each output frame as a 2D convolution, with its input frames stacked along the channels.

    On Hopper, cuDNN convolves a video of 96 channels at less than half its rate for an image, or for 192 channels.
    """
    frames = [frame for part in parts for frame in pixels(part).movedim(1, -1).unbind(1)]
    frames = [torch.zeros_like(frames[0])] * blank + frames if blank else frames
    depth, weight = weight.shape[2], weight.permute(0, 3, 4, 2, 1).flatten(3).movedim(-1, 1)
    results = [
        convolve(torch.cat(frames[first : first + depth], -1).movedim(-1, 1), weight, *geometry).movedim(1, -1)
        for first in range(len(frames) - depth + 1)
    ]
    return torch.stack(results, 1).movedim(-1, 1)
