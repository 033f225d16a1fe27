"""Undoes the splitting by which a VAE, such as SeedVR2's, limits the temporaries of torch's kernels.

Copying the parts takes longer than the arithmetic, and our kernels need no more memory for the whole.
"""

import math
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ....graph.edit import arguments, calls, insert, is_call, replace, substitute
from ....graph.sizes import expect
from ....graph.spec import is_tensor, spec
from ....graph.tape import compute_size
from .causal import frame_repeats, zero_padding
from .images import convolution

_MOST_STRIPS = 3
"""Stock holds three copies of a strip, so one copy of this many needs no more memory."""
_MOST_VALUES = 2**31
"""cuDNN's fast kernels index with 32 bits."""


class _Strip(NamedTuple):
    settings: list[Any]
    """The convolution's weight, bias and geometry."""
    sides: list[tuple[int, int]]
    halo: Any
    """The rows that it takes over from the strip before it, or None."""
    core: fx.Node


def join_norm_chunks(graph: fx.Graph) -> None:
    """GroupNorms of equal chunks of the channels are one GroupNorm."""
    for node in calls(graph, "cat"):
        parts, axis = arguments(node, "tensors", dim=0)
        if axis != 1 or not all(is_call(part, "group_norm") and spec(part) == spec(parts[0]) for part in parts):
            continue
        given = [arguments(part, "input", "num_groups", weight=None, bias=None, eps=1e-5) for part in parts]
        inputs, groups, gammas, betas, eps = zip(*given, strict=True)
        x, gamma, beta = _whole(inputs, 1), _whole(gammas, 0), _whole(betas, 0)
        if x and gamma and beta and len(set(groups)) == len(set(eps)) == 1 and type(groups[0]) is int:
            replace(node, F.group_norm, x, groups[0] * len(parts), gamma, beta, eps[0])


def join_convolution_strips(graph: fx.Graph) -> None:
    """Strips of rows may be split again into columns, so those come first."""
    for node in reversed(calls(graph, "transpose")) if calls(graph, "conv3d") else ():
        if not (node.users or node._erased):  # The last strip's halo is taken, but never used.
            substitute(node, node)
    for axis in (4, 3):
        for node in calls(graph, "cat"):
            parts, joined = arguments(node, "tensors", dim=0)
            if joined == axis and len(parts) > 1 and all(strips := [_strip(part, axis) for part in parts]):
                _join(node, axis, [strip for strip in strips if strip])


def _join(node: fx.Node, axis: int, strips: list[_Strip]) -> None:
    first, cores = strips[0], [strip.core for strip in strips]
    sources, sides = _sources(cores, axis), first.sides.copy()
    before, after = first.sides[axis - 2][0], strips[-1].sides[axis - 2][1]
    overlap = spec(first.settings[0]).shape[axis] - 1
    for at, strip in enumerate(strips):
        sides[axis - 2] = (0 if at else before, after if strip is strips[-1] else 0)
        follows = _is_tail(strip.halo, cores[at - 1], axis, overlap) if at else strip.halo is None
        if not (follows and strip.sides == sides and strip.settings == first.settings):
            return
    shape = list(spec(first.core).shape)
    shape[axis], sides[axis - 2] = sum(spec(core).shape[axis] for core in cores), (before, after)
    is_still = len(sources) == 2 and frame_repeats(sources[0]) and spec(sources[1]).shape[2] == 1
    values = (
        max(math.prod(spec(sources[-1]).shape if is_still else shape), math.prod(spec(node).shape)) if sources else 0
    )
    if not (0 < values < _MOST_VALUES and (is_still or len(strips) <= _MOST_STRIPS)):
        return
    _freeze_sizes(node, sources)
    x = insert(node, torch.cat, sources, axis - 1) if len(sources) > 1 else sources[0]
    padded = insert(node, F.pad, x, tuple(width for pair in reversed(sides) for width in pair))
    grown = [size + sum(pair) for size, pair in zip(shape, [(0, 0), (0, 0), *sides], strict=True)]
    for made, sizes in ((x, shape), (padded, grown)):
        made.meta.setdefault("spec", spec(first.core)._replace(shape=tuple(sizes)))
    replace(node, F.conv3d, padded, *first.settings)


def _strip(node: Any, axis: int) -> _Strip | None:
    if not is_call(node, "conv3d"):
        return None
    padded, *settings = convolution(node)
    if settings[2:5] != [(1, 1, 1), (0, 0, 0), (1, 1, 1)] or not (sides := zero_padding(padded)):
        return None
    x = padded.all_input_nodes[0]
    parts, joined = arguments(x, "tensors", dim=0) if is_call(x, "cat") else ((), None)
    return _Strip(settings, sides, *parts) if (joined, len(parts)) == (axis, 2) else _Strip(settings, sides, None, x)


def _sources(cores: list[fx.Node], axis: int) -> list[fx.Node]:
    """The tensors that were split into these strips, which join them on the axis before. Empty if there are none."""
    joins = [arguments(core, "tensors", dim=0) if is_call(core, "cat") else ([core], axis - 1) for core in cores]
    if any(joined != axis - 1 or len(parts) != len(joins[0][0]) for parts, joined in joins):
        return []
    wholes = [_whole(parts, axis) for parts in zip(*(parts for parts, _ in joins), strict=True)]
    return [whole for whole in wholes if whole] if all(wholes) else []


def _whole(parts: Any, axis: int) -> fx.Node | None:
    """The tensor of which these are all the parts, in order."""
    split: Any = parts[0].args[0] if is_call(parts[0], "getitem") else None
    if not is_call(split, "split", "chunk") or split.meta["parts"] != len(parts):
        return None
    x, _, split_axis = arguments(split, "input", sections=None, dim=0)
    in_order = all(is_call(part, "getitem") and part.args == (split, at) for at, part in enumerate(parts))
    return x if in_order and split_axis == axis else None


def _is_tail(halo: Any, core: fx.Node, axis: int, rows: int) -> bool:
    """Whether `halo` is `core.transpose(0, axis)[-rows:].transpose(0, axis)`."""
    if not (is_call(halo, "transpose") and halo.args[1:] == (0, axis) and is_call(cut := halo.args[0], "__getitem__")):
        return False
    turned, index = cut.args
    is_open = isinstance(index, slice) and index.stop is index.step is None
    return (
        is_open and is_call(turned, "transpose") and turned.args == (core, 0, axis) and spec(halo).shape[axis] == rows
    )


def _freeze_sizes(result: fx.Node, sources: list[fx.Node]) -> None:
    """Conditions on the strips' sizes would keep them alive, so they become conditions on the sources' sizes."""
    inner, ahead = set[fx.Node](), list(result.all_input_nodes)
    while ahead:
        node = ahead.pop()
        if node not in inner and node not in sources and (is_tensor(node) or "parts" in node.meta):
            inner.add(node)
            ahead += node.all_input_nodes[:1] if is_call(node, "conv3d") else node.all_input_nodes
    for source in sources:
        for axis, size in enumerate(spec(source).shape):
            insert(result, compute_size, expect, insert(result, Tensor.size, source, axis), size)
    for size_node in [user for node in inner for user in node.users if is_call(user, "size")]:
        tensor, size_axis = cast(tuple[fx.Node, int], size_node.args)
        substitute(size_node, insert(size_node, compute_size, int, spec(tensor).shape[size_axis]))
