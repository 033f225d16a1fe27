"""Merges the chunks and strips into which a VAE, such as SeedVR2's, splits tensors to limit torch's temporaries.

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

_MAX_STRIPS = 3
"""The most strips to merge. Stock holds three copies of a strip, so merging this many needs no more memory."""
_MAX_ELEMENTS = 2**31
"""The size limit of a merged tensor, because cuDNN's fast kernels use 32-bit indices."""


class _Strip(NamedTuple):
    settings: list[Any]
    """The convolution's weight, bias and geometry."""
    sides: list[tuple[int, int]]
    halo: Any
    """The rows that this strip shares with the previous one, or None."""
    core: fx.Node


def join_norm_chunks(graph: fx.Graph) -> None:
    """Replaces concatenated GroupNorms of equal channel chunks by one GroupNorm."""
    for node in calls(graph, "cat"):
        parts, axis = arguments(node, "tensors", dim=0)
        if axis != 1 or not all(is_call(part, "group_norm") and spec(part) == spec(parts[0]) for part in parts):
            continue
        given = [arguments(part, "input", "num_groups", weight=None, bias=None, eps=1e-5) for part in parts]
        inputs, groups, gammas, betas, eps = zip(*given, strict=True)
        x, gamma, beta = _split_source(inputs, 1), _split_source(gammas, 0), _split_source(betas, 0)
        if x and gamma and beta and len(set(groups)) == len(set(eps)) == 1 and type(groups[0]) is int:
            replace(node, F.group_norm, x, groups[0] * len(parts), gamma, beta, eps[0])


def join_convolution_strips(graph: fx.Graph) -> None:
    """Replaces convolutions of strips by one convolution. Row strips may be split into columns, so those go first."""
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
    if not (0 < values < _MAX_ELEMENTS and (is_still or len(strips) <= _MAX_STRIPS)):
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
    """Returns the tensors that were split along `axis` to form `cores`, or an empty list if there are none.

    With several sources, each core is a concatenation of their parts along `axis - 1`.
    """
    joins = [arguments(core, "tensors", dim=0) if is_call(core, "cat") else ([core], axis - 1) for core in cores]
    if any(joined != axis - 1 or len(parts) != len(joins[0][0]) for parts, joined in joins):
        return []
    wholes = [_split_source(parts, axis) for parts in zip(*(parts for parts, _ in joins), strict=True)]
    return [whole for whole in wholes if whole] if all(wholes) else []


def _split_source(parts: Any, axis: int) -> fx.Node | None:
    """Returns the tensor that was split along `axis` into exactly these `parts`, in this order, or None."""
    split: Any = parts[0].args[0] if is_call(parts[0], "getitem") else None
    if not is_call(split, "split", "chunk") or split.meta["parts"] != len(parts):
        return None
    x, _, split_axis = arguments(split, "input", sections=None, dim=0)
    in_order = all(is_call(part, "getitem") and part.args == (split, at) for at, part in enumerate(parts))
    return x if in_order and split_axis == axis else None


def _is_tail(halo: Any, core: fx.Node, axis: int, rows: int) -> bool:
    """Returns whether `halo` is `core.transpose(0, axis)[-rows:].transpose(0, axis)`."""
    if not (is_call(halo, "transpose") and halo.args[1:] == (0, axis) and is_call(cut := halo.args[0], "__getitem__")):
        return False
    turned, index = cut.args
    is_open = isinstance(index, slice) and index.stop is index.step is None
    return (
        is_open and is_call(turned, "transpose") and turned.args == (core, 0, axis) and spec(halo).shape[axis] == rows
    )


def _freeze_sizes(result: fx.Node, sources: list[fx.Node]) -> None:
    """Specialises on the sources' sizes, because conditions on the strips' sizes would keep the strips alive."""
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
