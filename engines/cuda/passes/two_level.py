"""Assigns layers, with their residual adds, to the two-level kernels. This pass runs after the other fusions.

A graph runs at every size, so a layer is assigned if our kernel is faster on a large input. Each call chooses again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, only_user, replace
from ....graph.spec import spec
from .. import fused, tunables
from ..kernels.launch import HALF
from ..kernels.two_level import RUN, SHORT_RUN
from .patterns import on_all_axes, same_shape, same_type, terms

Wins = Callable[[tunables.ShapeClass], bool]


def take_gemms(graph: fx.Graph, wins: Wins) -> None:
    def is_taken(weight: fx.Node) -> bool:
        shape, dtype = spec(weight).shape, spec(weight).dtype
        return len(shape) == 2 and _fits(weight, RUN) and wins(tunables.gemm(dtype, tunables.LARGE, *shape))

    for node in calls(graph, "linear", "linear_geglu"):
        x, weight, bias = arguments(node, "input", "weight", bias=None)
        if same_type(node, x, weight, bias or weight) and is_taken(weight):
            if is_call(node, "linear"):
                replace(node, fused.two_level_linear, x, weight, bias, None)
            else:
                replace(node, fused.two_level_geglu, x, weight, bias)
    for node in calls(graph, "linears"):
        weights: Any = node.args[1:]
        if len(weights) <= 3 and same_shape(*weights) and is_taken(weights[0]):
            node.target = fused.two_level_linears
    for node in calls(graph, "add"):
        if call := _with_residual(terms(node)):
            replace(node, *call)
    for node in calls(graph, "norm_rows"):
        x, residual = arguments(node, "input", "residual")
        if residual and (call := _with_residual([(x, residual), (residual, x)])):
            gemm = x if call[-1] is residual else residual
            node.args = (insert(node, *call, like=gemm), None, *node.args[2:])
            graph.erase_node(gemm)


def take_convolutions(graph: fx.Graph, wins: Wins) -> None:
    for node in calls(graph, "pointwise"):
        x, weight = arguments(node, "input", "weight")
        # In bf16, converting the operands would cost more than the GEMM.
        if spec(weight).dtype != torch.bfloat16 and _is_taken(weight, wins):
            _take_with_epilogue(node, x, weight, 1, 0)
    for node in calls(graph, "convolve", "convolve_frames"):
        given: Any = node.args
        *sources, weight, strides, paddings, dilation, groups = given
        if is_video := len(spec(weight).shape) == 5:
            if (strides[0], paddings[0], spec(weight).dtype) != (1, 0, torch.bfloat16):
                continue
            strides, paddings = strides[1:], paddings[1:]
        stride, padding = on_all_axes(strides), on_all_axes(paddings)
        is_plain = type(stride) is int and padding in (0, 1) and on_all_axes(dilation) == groups == 1
        if is_plain and spec(weight).shape[-2:] == (3, 3) and _is_taken(weight, wins):
            if is_video:
                frames = sources if len(sources) == 2 else (0, sources)
                replace(node, fused.two_level_convolve_frames, *frames, *given[-5:])
            else:
                _take_with_epilogue(node, sources[0], weight, stride, padding)


def _take_with_epilogue(node: fx.Node, x: fx.Node, weight: fx.Node, stride: int, padding: int) -> None:
    user = only_user(node)
    is_biased = is_call(user, "add_bias") and user.args[0] is node and len(user.args) == 4
    last, epilogue = (user, user.args[1:]) if is_biased else (node, (None, None, None))
    replace(last, fused.two_level_convolve, x, weight, stride, padding, *epilogue)


def _is_taken(weight: fx.Node, wins: Wins) -> bool:
    shape, dtype = spec(weight).shape, spec(weight).dtype
    return _fits(weight, SHORT_RUN if dtype == torch.bfloat16 else RUN) and wins(tunables.convolution(dtype, shape))


def _fits(weight: fx.Node, run: int) -> bool:
    shape = spec(weight).shape
    return spec(weight).dtype in HALF and shape[0] % 16 == 0 and shape[1] % run == 0


def _with_residual(orders: list[tuple[fx.Node, fx.Node]]) -> tuple[Any, ...] | None:
    """Returns the fused call for an add in which one operand is a GEMM with no other user, else None."""
    for gemm, residual in orders:
        is_bare = is_private(gemm, "two_level_linear") and gemm.args[3] is None
        if is_bare and gemm is not residual and same_shape(gemm, residual):
            return fused.two_level_linear, *gemm.args[:3], residual
    return None
