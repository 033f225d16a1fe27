"""Gives fp16 layers to the two-level kernels, with the sums that follow them. It runs after the other fusions."""

from typing import Any

import torch
from torch import fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, replace
from ....graph.spec import spec
from .. import fused
from ..kernels.two_level import RUN
from .patterns import on_all_axes, same_shape, same_type, terms

_DTYPE = torch.float16


def take_products(graph: fx.Graph) -> None:
    for node in calls(graph, "linear", "linear_geglu"):
        x, weight, bias = arguments(node, "input", "weight", bias=None)
        if _fits(weight) and len(spec(weight).shape) == 2 and same_type(node, x, weight, bias or weight):
            if is_call(node, "linear"):
                replace(node, fused.two_level_linear, x, weight, bias, None)
            else:
                replace(node, fused.two_level_geglu, x, weight, bias)
    for node in calls(graph, "linears"):
        weights: Any = node.args[1:]
        if len(weights) <= 3 and same_shape(*weights) and _fits(weights[0]):
            node.target = fused.two_level_linears
    for node in calls(graph, "add"):
        if call := _with_residual(terms(node)):
            replace(node, *call)
    for node in calls(graph, "norm_rows"):
        x, residual = arguments(node, "input", "residual")
        if residual and (call := _with_residual([(x, residual), (residual, x)])):
            product = x if call[-1] is residual else residual
            node.args = (insert(node, *call, like=product), None, *node.args[2:])
            graph.erase_node(product)
    for node in calls(graph, "pointwise"):
        x, weight = arguments(node, "input", "weight")
        _take_convolution(node, x, weight, 1, 0)


def take_convolutions(graph: fx.Graph) -> None:
    for node in calls(graph, "convolve"):
        x, weight, *geometry, groups = arguments(node, "input", "weight", "stride", "padding", "dilation", "groups")
        stride, padding, dilation = map(on_all_axes, geometry)
        if spec(weight).shape[2:] == (3, 3) and type(stride) is int and padding in (0, 1) and dilation == groups == 1:
            _take_convolution(node, x, weight, stride, padding)


def _take_convolution(node: fx.Node, x: fx.Node, weight: fx.Node, stride: int, padding: int) -> None:
    if _fits(weight):
        user = next(iter(node.users), None)
        is_biased = len(node.users) == 1 and is_call(user, "add_bias") and user.args[0] is node and len(user.args) == 4
        last, epilogue = (user, user.args[1:]) if user and is_biased else (node, (None, None, None))
        replace(last, fused.two_level_convolve, x, weight, stride, padding, *epilogue)


def _fits(weight: fx.Node) -> bool:
    shape = spec(weight).shape
    return spec(weight).dtype == _DTYPE and len(shape) > 1 and shape[0] % 16 == 0 and shape[1] % RUN == 0


def _with_residual(orders: list[tuple[fx.Node, fx.Node]]) -> tuple[Any, ...] | None:
    """The call for a sum of which one term is a product that nothing else reads."""
    for product, residual in orders:
        is_bare = is_private(product, "two_level_linear") and product.args[3] is None
        if is_bare and product is not residual and same_shape(product, residual):
            return fused.two_level_linear, *product.args[:3], residual
    return None
