"""Runs convolutions in channels last, and fuses each one's bias into the following operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, is_weight, only_user, replace, replace_all
from ....graph.spec import spec
from .. import constants, fused
from .patterns import on_all_axes, same_shape, same_type, terms


def fold_upsampling(graph: fx.Graph) -> None:
    for node in calls(graph, "conv2d"):
        large, weight, bias, *geometry = convolution(node)
        if not (is_private(large, "interpolate") and is_weight(weight) and same_type(node, large, weight, bias)):
            continue
        x, size, factor, mode = arguments(large, "input", size=None, scale_factor=None, mode="nearest")
        fits = input_of_2x_upsample(large) or (factor is None and isinstance(size, (tuple, list)) and mode == "nearest")
        is_plain = spec(weight).shape[2:] == (3, 3) and all(on_all_axes(each) == 1 for each in geometry)
        if fits and is_plain and len(spec(x).shape) == 4:
            replace(node, fused.upsample_convolve, x, size, weight, insert(node, constants.quarters, weight), bias)


def split_convolutions(graph: fx.Graph) -> None:
    for node in calls(graph, "conv2d"):
        x, weight, bias, *geometry = convolution(node)
        if len(spec(x).shape) != 4 or not same_type(node, x, weight, bias or weight):
            continue
        stride, padding, dilation, groups = map(on_all_axes, geometry)
        has_tf32 = spec(x).dtype == torch.float32 and spec(x).device.type == "cuda"  # A GEMM would lose that.
        if not has_tf32 and spec(weight).shape[2:] == (1, 1) and (stride, padding, groups) == (1, 0, 1):
            call: tuple[Any, ...] = (fused.pointwise, x, weight)
        elif _is_narrow(spec(weight).shape, padding) and stride == dilation == groups == 1:
            call = (fused.narrow_convolve, x, weight)
        else:
            laid = insert(node, constants.channels_last, weight, like=weight) if is_weight(weight) else weight
            call = (fused.convolve, x, laid, *geometry)
        if bias is None:
            replace(node, *call)
        else:
            replace(node, fused.add_bias, insert(node, *call, like=node), bias, None, None)


def fuse_residuals(graph: fx.Graph) -> None:
    for node in calls(graph, "add"):
        for first, second in terms(node):
            x, bias = without_bias(first)
            if bias is not None and first is not second and same_shape(node, first, second):
                replace(node, fused.add_bias, x, bias, *without_bias(second))
                break


def fuse_group_norms(graph: fx.Graph) -> None:
    for node in calls(graph, "group_norm"):
        x, groups, gamma, beta, eps = arguments(node, "input", "num_groups", weight=None, bias=None, eps=1e-5)
        if len(spec(x).shape) != 4 or not same_type(node, x, gamma, beta):
            continue
        x, shift = _without_shift(x)
        x, bias = without_bias(x)
        last = with_silu(node)
        replace(last, fused.norm_groups, x, bias, shift, groups, gamma, beta, eps, last is not node)


def fuse_rectifiers(graph: fx.Graph) -> None:
    """Fuses a ReLU or leaky ReLU into `add_bias`. This must follow the passes that take `add_bias` apart."""
    for node in calls(graph, "relu", "leaky_relu"):
        (x,), slope = arguments(node, "input"), rectifier_slope(node)
        if is_private(x, "add_bias") and len(x.args) == 4 and slope is not None:
            replace(node, fused.add_bias, *x.args, slope)


def fuse_scaled_residuals(graph: fx.Graph) -> None:
    """Fuses `gain * (x + bias) + residual`, the scaled residual add in an upscaler's blocks."""
    for node in calls(graph, "add"):
        for scaled, residual in terms(node):
            if not is_private(scaled, "mul") or type(gain := scaled.args[-1]) is not float or scaled is residual:
                continue
            x, bias = without_bias(scaled.all_input_nodes[0])
            if bias is not None and same_shape(node, scaled, residual):
                replace(node, fused.add_bias, x, bias, residual, None, 1.0, gain)
                break


def fuse_sigmoid_gates(graph: fx.Graph) -> None:
    """Fuses `(x + residual) * (sigmoid(x) - offset)`, SPAN's parameter-free attention. The gate may be used again."""
    for node in calls(graph, "mul"):
        for total, gate in terms(node):
            if not (is_private(total, "add") and is_call(gate, "sub") and not gate.kwargs):
                continue
            sigmoid, offset = arguments(gate, "input", "other")
            if not (is_private(sigmoid, "sigmoid") and type(offset) is float and len(spec(node).shape) == 4):
                continue
            residual = dict(terms(total)).get(x := arguments(sigmoid, "input")[0])
            if residual is not None and residual < gate and same_shape(node, x, residual):
                replace_all([gate, node], fused.sigmoid_gate, x, residual, offset)
                break


def join_channels(graph: fx.Graph) -> None:
    for node in calls(graph, "cat"):
        parts, axis = arguments(node, "tensors", dim=0)
        is_last = all(is_call(part, "add_bias") or spec(part).stride[1:2] == (1,) for part in parts)
        if axis == 1 and is_last and all(len(spec(part).shape) == 4 for part in parts):
            replace(node, fused.join_channels, parts)


def input_of_2x_upsample(node: fx.Node) -> fx.Node | None:
    """Returns the input of `node` if that is a nearest-neighbour upsampling by two."""
    if not is_call(node, "interpolate"):
        return None
    x, _, factor, mode = arguments(node, "input", size=None, scale_factor=None, mode="nearest")
    return x if on_all_axes(factor) == 2 and mode in ("nearest", "nearest-exact") else None


def rectifier_slope(node: fx.Node) -> float | None:
    """Returns the negative slope of a ReLU or leaky ReLU, or None for any other node."""
    if is_call(node, "leaky_relu") and type(slope := arguments(node, "input", negative_slope=0.01)[1]) is float:
        return slope
    return 0.0 if is_call(node, "relu") else None


def with_silu(node: fx.Node) -> fx.Node:
    """Returns the SiLU that is the only user of `node`, or else `node` itself."""
    return user if is_call(user := only_user(node), "silu") else node


def convolution(node: fx.Node) -> list[Any]:
    return arguments(node, "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)


def without_bias(node: fx.Node) -> tuple[Any, Any]:
    if is_private(node, "add_bias") and node.args[2:] == (None, None):
        return node.args[0], node.args[1]
    return node, None


def _is_narrow(weight: Sequence[int], padding: Any) -> bool:
    """Returns whether a convolution keeps the size and the few channels of its input, and has a large kernel."""
    outputs, inputs, height, width = weight
    return outputs == inputs <= 16 and height == width >= 9 and width % 2 == 1 and padding == width // 2


def _without_shift(node: fx.Node) -> tuple[fx.Node, fx.Node | None]:
    """Splits off a term with one value per image and channel, such as the time embedding."""
    for x, shift in terms(node) if is_private(node, "add") else []:
        if same_shape(node, x) and spec(shift).shape == (*spec(x).shape[:2], 1, 1):
            return x, shift
    return node, None
