"""Normalizations, and the reductions that they are made of."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F

from ..ops import register_op
from .common import Flow, Tensor, integers, per_channel, torch_callables


@register_op(F.group_norm)
def group_norm(
    flow: Flow, input: Tensor, num_groups: int, weight: Tensor = None, bias: Tensor = None, eps: float = 1e-5
) -> Tensor:
    if input.is_cuda and weight is not None and bias is not None:
        return flow._C.group_norm(input, weight, bias, True, num_groups, eps)
    weight, bias = (None if vector is None else per_channel(vector, input) for vector in (weight, bias))
    return _affine(_standardize(flow, input, input.shape[0] * num_groups, eps), weight, bias)


@register_op(F.layer_norm)
def layer_norm(
    flow: Flow,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor = None,
    bias: Tensor = None,
    eps: float = 1e-5,
) -> Tensor:
    rows = math.prod(input.shape) // math.prod(normalized_shape)
    # On the CPU, OneFlow's layer norm kernel aborts the process.
    if input.is_cuda and weight is not None and bias is not None and input.ndim > len(normalized_shape):
        return flow.nn.functional.layer_norm(input, tuple(normalized_shape), weight, bias, eps)
    return _affine(_standardize(flow, input, rows, eps), weight, bias)


def _standardize(flow: Flow, input: Tensor, rows: int, eps: float) -> Tensor:
    """Splits `input` into `rows` equal rows, and normalises each to mean 0 and variance 1.

    The batch norm kernel applies the statistics, because broadcasting along an inner axis is very slow on the CPU. It
    does not compute them, because its single float32 pass loses the variance of long rows with a large mean.
    """
    table = input.to(flow.float64 if input.dtype == flow.float64 else flow.float32).reshape(1, rows, -1)
    mean, variance = table.mean(dim=[0, 2]), table.var(dim=[0, 2], unbiased=False)
    table = flow._C.normalization(table, mean, variance, axis=1, epsilon=eps, is_training=False)
    return table.reshape(*input.shape).to(input.dtype)


def _affine(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    scaled = input if weight is None else input * weight
    return scaled if bias is None else scaled + bias


@register_op(F.softmax, *torch_callables("softmax"))
def softmax(flow: Flow, input: Tensor, dim: int, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    if dim is None:
        raise NotImplementedError("softmax without a dimension")
    return flow.softmax(input.to(dtype or input.dtype), dim)


def _register_reduction(name: str) -> None:
    @register_op(*torch_callables(name))
    def reduce(flow: Flow, input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        axes = [] if dim is None else [axis % input.ndim for axis in integers([dim])]
        return getattr(flow, name)(input.to(dtype or input.dtype), axes or list(range(input.ndim)), keepdim)


for _name in ("sum", "mean", "amax", "amin"):
    _register_reduction(_name)
