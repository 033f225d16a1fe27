"""Convolutions, pooling and padding."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F

from ..ops import register_op
from .common import Flow, Tensor, per_axis, per_channel


@register_op(F.conv1d, F.conv2d, F.conv3d)
def conv(
    flow: Flow,
    input: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    axes = weight.ndim - 2
    if isinstance(padding, str) or input.ndim != weight.ndim:
        raise NotImplementedError("a convolution with named padding or without a batch")
    window = (per_axis(value, axes) for value in (stride, padding, dilation))
    output = getattr(flow._C, f"conv{axes}d")(input, weight, None, *window, groups)
    # On the CPU, the convolution's fused bias costs more than the convolution itself.
    return output if bias is None else output + per_channel(bias, output)


@register_op(F.avg_pool2d)
def avg_pool2d(
    flow: Flow,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if input.ndim != 4:
        raise NotImplementedError("pooling without a batch")
    window = (per_axis(value, 2) for value in (kernel_size, stride or kernel_size, padding))
    return flow._C.avg_pool2d(input, *window, ceil_mode, count_include_pad, divisor_override or 0)


@register_op(F.pad)
def pad(flow: Flow, input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if min(pad) < 0:
        raise NotImplementedError("negative padding")
    if mode == "constant":
        return flow._C.pad(input, list(pad), mode, value or 0)
    for axis, before, after in zip(reversed(range(input.ndim)), pad[::2], pad[1::2], strict=False):
        size = input.shape[axis]
        if mode == "circular":
            head, tail = [(size - before, before)], [(0, after)]
        elif mode == "replicate":
            head, tail = [(0, 1)] * before, [(size - 1, 1)] * after
        else:
            head, tail = [(before - i, 1) for i in range(before)], [(size - 2 - i, 1) for i in range(after)]
        left, right = ([flow.narrow(input, axis, *span) for span in side if span[1]] for side in (head, tail))
        input = flow.cat([*left, input, *right], axis)
    return input
