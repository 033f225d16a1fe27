"""Canonicalises causal 3D convolutions with explicit padding, as in SeedVR2's VAE, for the passes that follow."""

import operator
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, is_weight, replace, substitute
from ....graph.sizes import expect
from ....graph.spec import spec
from ....graph.tape import compute_size
from .images import convolution
from .tidy import take_sizes_early

_FIRST_FRAME = (slice(None), slice(None), slice(None, 1))


def release_sizes(graph: fx.Graph) -> None:
    """Rewrites size queries to use a node's input, so that they do not keep alive nodes that later passes remove."""
    for node in calls(graph, "size"):
        source, axis = cast(tuple[fx.Node, int], node.args)
        if is_call(source, "group_norm"):
            node.replace_input_with(source, source.all_input_nodes[0])
        elif sides := zero_padding(source):
            _resize(node, operator.add, sum([(0, 0), (0, 0), *sides][axis]))
    take_sizes_early(graph)
    for node in calls(graph, "size"):
        if count := frame_repeats(node.args[0]):
            _resize(node, operator.mul, count if node.args[1] == 2 else 1)


def _resize(size: fx.Node, function: Any, operand: int) -> None:
    source: Any = size.args[0]
    before = insert(size, Tensor.size, source.all_input_nodes[0], size.args[1])
    substitute(size, insert(size, compute_size, function, before, operand))


def activate_before_reshaping(graph: fx.Graph) -> None:
    """Moves a SiLU up to the GroupNorm that ran on a video's frames, where the two can be fused."""
    for node in calls(graph, "silu"):
        source = last = node.all_input_nodes[0]
        while is_private(source, "reshape", "transpose"):
            first, source = source, source.all_input_nodes[0]
        if source is not last and is_private(source, "group_norm"):
            first.replace_input_with(source, insert(first, F.silu, source, like=source))
            substitute(node, last)


def fold_zero_padding(graph: fx.Graph) -> None:
    """Folds a zero `pad` into its convolution. Asymmetric padding uses the wider side, and the result is cropped."""
    for node in calls(graph, "conv3d"):
        padded, weight, bias, stride, padding, dilation, groups = convolution(node)
        if not (is_private(padded, "pad") and (sides := zero_padding(padded))):
            continue
        if (padding, stride) != ((0, 0, 0), (1, 1, 1)):
            continue
        x = padded.all_input_nodes[0]
        wide = insert(node, F.conv3d, x, weight, bias, stride, tuple(map(max, sides)), dilation, groups, like=node)
        if all(before == after for before, after in sides):
            substitute(node, wide)
        else:
            crop = [slice(max(pair) - pair[0], pair[1] - max(pair) or None) for pair in sides]
            replace(node, Tensor.__getitem__, wide, (..., *crop))


def fold_still_frames(graph: fx.Graph) -> None:
    """Replaces a convolution of one frame, repeated to the kernel's depth, by one with the kernel summed over time."""
    for node in calls(graph, "conv3d"):
        frames, weight, bias, stride, padding, dilation, groups = convolution(node)
        if not (is_private(frames, "cat") and is_weight(weight) and type(padding) is tuple and dilation == (1, 1, 1)):
            continue
        (head, *rest), axis = arguments(frames, "tensors", dim=0)
        if axis != 2 or padding[0] or len(rest) != 1 or spec(x := rest[0]).shape[2] != 1:
            continue
        if frame_repeats(head) == spec(weight).shape[2] - 1 and _is_first_frame(head.args[0], x):
            insert(node, compute_size, expect, insert(node, Tensor.size, x, 2), 1)
            summed = insert(node, Tensor.sum, weight, 2, True)
            summed.meta["spec"] = spec(weight)._replace(shape=(*spec(weight).shape[:2], 1, *spec(weight).shape[3:]))
            replace(node, F.conv3d, x, summed, bias, stride, padding, dilation, groups)


def repeat_frames_in_channels_last(graph: fx.Graph) -> None:
    """Replaces a `tile` of frames by a `cat`, because `tile` returns channels first, as would every `cat` after it."""
    for node in calls(graph, "tile"):
        if count := frame_repeats(node):
            replace(node, torch.cat, [node.args[0]] * count, 2)


def zero_padding(node: Any) -> list[tuple[int, int]] | None:
    """Returns the (before, after) widths of a zero `pad` on a video's frames, rows and columns, or else None."""
    if not is_call(node, "pad") or len(spec(node).shape) != 5:
        return None
    _, widths, mode, value = arguments(node, "input", "pad", mode="constant", value=None)
    if mode != "constant" or value or len(widths) != 6 or not all(type(n) is int and n >= 0 for n in widths):
        return None
    return [(widths[4], widths[5]), (widths[2], widths[3]), (widths[0], widths[1])]


def frame_repeats(node: Any) -> int | None:
    """Returns how many times a `tile` repeats a video's frames, or None for any other node."""
    if not is_call(node, "tile") or len(node.args) != 2 or len(spec(node).shape) != 5:
        return None
    counts: Any = node.args[1]
    is_in_time = isinstance(counts, (tuple, list)) and [*counts[:2], *counts[3:]] == [1] * 4
    return counts[2] if is_in_time and type(counts[2]) is int else None


def _is_first_frame(node: Any, video: fx.Node) -> bool:
    return is_call(node, "__getitem__") and node.args == (video, _FIRST_FRAME)
