"""Fusion passes for video VAEs, and channels-last replacements for their repeats and reshapes."""

from itertools import accumulate
from operator import mul
from typing import Any

from torch import fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, replace
from ....graph.spec import spec
from .. import fused
from .images import convolution, with_silu, without_bias
from .patterns import same_type, terms


def split_video_convolutions(graph: fx.Graph) -> None:
    """Splits each `conv3d` into a convolution and a bias add. The weights are small, so no copy of them is kept."""
    for node in calls(graph, "conv3d"):
        x, weight, bias, *geometry = convolution(node)
        is_explicit = all(isinstance(setting, (tuple, list)) and len(setting) == 3 for setting in geometry[:3])
        if is_explicit and len(spec(x).shape) == 5 and same_type(node, x, weight, bias):
            replace(
                node, fused.add_bias, insert(node, fused.convolve, x, weight, *geometry, like=node), bias, None, None
            )


def fuse_earlier_frames(graph: fx.Graph) -> None:
    """Fuses into a causal convolution the `cat` that prepends earlier frames, or zeros in their place."""
    for node in calls(graph, "convolve"):
        x, *rest = node.args
        if is_call(x, "cat") and len(spec(x).shape) == 5:
            parts, axis = arguments(x, "tensors", dim=0)
            size: Any = parts[0].args[0] if is_call(parts[0], "zeros") and parts[0].args else None
            frames = (size[2], parts[1:]) if isinstance(size, (tuple, list)) and len(parts) > 1 else (0, parts)
            if axis == 2 and same_type(x, *parts):
                replace(node, fused.convolve_frames, *frames, *rest)


def fuse_channel_norms(graph: fx.Graph) -> None:
    """Fuses `normalize(x) * factor * gamma` over the channels, with a bias before it and a SiLU after it."""
    for node in calls(graph, "mul"):
        for scaled, gamma in terms(node):
            if not (is_private(scaled, "mul") and is_private(normal := scaled.args[0], "normalize")):
                continue
            x, power, axis, eps = arguments(normal, "input", p=2.0, dim=1, eps=1e-12)
            shape, factor = spec(x).shape, scaled.args[1]
            fits = len(shape) in (4, 5) and spec(gamma).shape == (shape[1], *[1] * (len(shape) - 2))
            if fits and (power, axis, type(factor)) == (2, 1, float) and same_type(node, x):
                last = with_silu(node)
                replace(last, fused.norm_channels, *without_bias(x), gamma, factor, eps, last is not node)
                break


def fuse_mirrored_edges(graph: fx.Graph) -> None:
    for node in calls(graph, "pad"):
        x, widths, mode = arguments(node, "input", "pad", mode="constant")
        if mode == "reflect" and tuple(widths) == (1, 1, 1, 1, 0, 0) and len(spec(x).shape) == 5:
            parts, axis = arguments(x, "tensors", dim=0) if is_private(x, "cat") else ([x], 2)
            replace(node, fused.mirror_frames, parts if axis == 2 and same_type(x, *parts) else [x])


def fuse_pixel_norms(graph: fx.Graph) -> None:
    """Fuses `x / sqrt(mean(x ** 2) + eps)` over the channels, with a bias before it and a SiLU after it."""
    for node in calls(graph, "div"):
        x, root = arguments(node, "input", "other")
        if node.kwargs or not (is_private(root, "sqrt") and is_private(total := root.args[0], "add")) or total.kwargs:
            continue
        mean, eps = total.args
        if type(eps) is not float or not is_private(mean, "mean") or len(spec(node).shape) != 5:
            continue
        square, *settings = arguments(mean, "input", dim=None, keepdim=False, dtype=None)
        if settings == [1, True, None] and is_private(square, "pow") and square.args == (x, 2) and same_type(node, x):
            last = with_silu(node)
            norm = replace(last, fused.norm_pixels, x, None, eps, last is not node)
            if (unbiased := without_bias(x))[1] is not None:
                replace(norm, fused.norm_pixels, *unbiased, *norm.args[2:])


def keep_channels_last(graph: fx.Graph) -> None:
    """Replaces repeats and reshapes that return channels first, which makes the following add several times slower."""
    for node in calls(graph, "repeat", "repeat_interleave"):
        x, counts = node.all_input_nodes[0], list(node.args[1:])
        if len(spec(node).shape) == len(spec(x).shape) == 5:
            if is_call(node, "repeat_interleave") and node.kwargs == {"dim": 1} and type(counts[0]) is int:
                replace(node, fused.repeat_channels, x, counts[0], True)
            elif is_call(node, "repeat") and counts[:1] + counts[2:] == [1] * 4:
                replace(node, fused.repeat_channels, x, counts[1], False)
    for node in calls(graph, "reshape"):
        x, sizes = node.all_input_nodes[0], node.args[1:]
        shape = sizes[0] if len(sizes) == 1 else sizes
        is_explicit = isinstance(shape, (tuple, list)) and len(shape) == 5 and -1 not in shape
        if is_explicit and is_call(x, "permute") and _merges_neighbours(spec(x).shape, spec(node).shape):
            replace(node, fused.merge_axes, x, shape)


def _merges_neighbours(before: tuple[int, ...], after: tuple[int, ...]) -> bool:
    return len(before) == 8 and set(accumulate(after, mul)) <= set(accumulate(before, mul))
