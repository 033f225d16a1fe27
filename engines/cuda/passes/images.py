"""Convolutions in channels last, with their bias folded into whatever comes next."""

from typing import Any

from torch import fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, is_weight, replace
from ....graph.spec import spec
from .. import constants, fused
from .patterns import on_all_axes, same_shape, same_type, terms


def fold_upsampling(graph: fx.Graph) -> None:
    for node in calls(graph, "conv2d"):
        large, weight, bias, *geometry = _convolution(node)
        if not (is_private(large, "interpolate") and is_weight(weight) and same_type(node, large, weight, bias)):
            continue
        x, size, factor, mode = arguments(large, "input", size=None, scale_factor=None, mode="nearest")
        doubles = on_all_axes(factor) == 2 and mode in ("nearest", "nearest-exact")
        fits = doubles or (factor is None and isinstance(size, (tuple, list)) and mode == "nearest")
        is_plain = spec(weight).shape[2:] == (3, 3) and all(on_all_axes(each) == 1 for each in geometry)
        if fits and is_plain and len(spec(x).shape) == 4:
            replace(node, fused.upsample_convolve, x, size, weight, insert(node, constants.quarters, weight), bias)


def split_convolutions(graph: fx.Graph) -> None:
    for node in calls(graph, "conv2d"):
        x, weight, bias, *geometry = _convolution(node)
        if len(spec(x).shape) != 4 or not same_type(node, x, weight, bias or weight):
            continue
        stride, padding, _, groups = map(on_all_axes, geometry)
        if spec(weight).shape[2:] == (1, 1) and (stride, padding, groups) == (1, 0, 1):
            call: tuple[Any, ...] = (fused.pointwise, x, weight)
        else:
            laid = insert(node, constants.channels_last, weight, like=weight) if is_weight(weight) else weight
            call = (fused.convolve, x, laid, *geometry)
        if bias is None:
            replace(node, *call)
        else:
            replace(node, fused.add_bias, insert(node, *call, like=node), bias, None, None)


def split_video_convolutions(graph: fx.Graph) -> None:
    """The weights are small, so no copy of them is kept."""
    for node in calls(graph, "conv3d"):
        x, weight, bias, *geometry = _convolution(node)
        is_spelled_out = all(isinstance(setting, (tuple, list)) and len(setting) == 3 for setting in geometry[:3])
        if is_spelled_out and len(spec(x).shape) == 5 and same_type(node, x, weight, bias):
            replace(
                node, fused.add_bias, insert(node, fused.convolve, x, weight, *geometry, like=node), bias, None, None
            )


def fuse_earlier_frames(graph: fx.Graph) -> None:
    """A causal convolution joins them to its input, or zeros that stand for them."""
    for node in calls(graph, "convolve"):
        x, *rest = node.args
        if is_call(x, "cat") and len(spec(x).shape) == 5:
            parts, axis = arguments(x, "tensors", dim=0)
            size: Any = parts[0].args[0] if is_call(parts[0], "zeros") and parts[0].args else None
            frames = (size[2], parts[1:]) if isinstance(size, (tuple, list)) and len(parts) > 1 else (0, parts)
            if axis == 2 and same_type(x, *parts):
                replace(node, fused.convolve_frames, *frames, *rest)


def fuse_channel_norms(graph: fx.Graph) -> None:
    """The pattern is `normalize(x) * factor * gamma`, over the channels."""
    for node in calls(graph, "mul"):
        for scaled, gamma in terms(node):
            if not (is_private(scaled, "mul") and is_private(normal := scaled.args[0], "normalize")):
                continue
            x, power, axis, eps = arguments(normal, "input", p=2.0, dim=1, eps=1e-12)
            shape, factor = spec(x).shape, scaled.args[1]
            fits = len(shape) in (4, 5) and spec(gamma).shape == (shape[1], *[1] * (len(shape) - 2))
            if fits and (power, axis, type(factor)) == (2, 1, float) and same_type(node, x):
                last = _with_silu(node)
                replace(last, fused.norm_channels, *_without_bias(x), gamma, factor, eps, last is not node)
                break


def fuse_residuals(graph: fx.Graph) -> None:
    for node in calls(graph, "add"):
        for first, second in terms(node):
            x, bias = _without_bias(first)
            if bias is not None and first is not second and same_shape(node, first, second):
                replace(node, fused.add_bias, x, bias, *_without_bias(second))
                break


def fuse_group_norms(graph: fx.Graph) -> None:
    for node in calls(graph, "group_norm"):
        x, groups, gamma, beta, eps = arguments(node, "input", "num_groups", weight=None, bias=None, eps=1e-5)
        if len(spec(x).shape) != 4 or not same_type(node, x, gamma, beta):
            continue
        x, shift = _without_shift(x)
        x, bias = _without_bias(x)
        last = _with_silu(node)
        replace(last, fused.norm_groups, x, bias, shift, groups, gamma, beta, eps, last is not node)


def fuse_rectifiers(graph: fx.Graph) -> None:
    """It comes after the passes that take a bias apart again."""
    for node in calls(graph, "relu", "leaky_relu"):
        x, slope = arguments(node, "input", negative_slope=0.01) if is_call(node, "leaky_relu") else (node.args[0], 0.0)
        if is_private(x, "add_bias") and len(x.args) == 4 and type(slope) is float:
            replace(node, fused.add_bias, *x.args, slope)


def _with_silu(node: fx.Node) -> fx.Node:
    """The SiLU that is its only user, or else `node` itself."""
    user = next(iter(node.users), None)
    return user if len(node.users) == 1 and is_call(user, "silu") else node


def _convolution(node: fx.Node) -> list[Any]:
    return arguments(node, "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)


def _without_bias(node: fx.Node) -> tuple[Any, Any]:
    if is_private(node, "add_bias") and node.args[2] is None:
        return node.args[0], node.args[1]
    return node, None


def _without_shift(node: fx.Node) -> tuple[fx.Node, fx.Node | None]:
    """Splits off a term with one value per image and channel, such as the time embedding."""
    for x, shift in terms(node) if is_private(node, "add") else []:
        if same_shape(node, x) and spec(shift).shape == (*spec(x).shape[:2], 1, 1):
            return x, shift
    return node, None
