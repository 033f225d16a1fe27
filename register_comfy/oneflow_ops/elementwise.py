"""Arithmetic, comparisons and activations.

Floor division and remainders are left out: OneFlow gets them wrong for negative integers.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..ops import register_op
from .common import Flow, Tensor, torch_callables
from .creation import full


def _register_unary(name: str, *others: Callable[..., Any]) -> None:
    @register_op(*torch_callables(name), *others)
    def unary(flow: Flow, input: Tensor) -> Tensor:
        return getattr(flow, name)(input)


for _name in ("abs", "cos", "erf", "exp", "log", "reciprocal", "rsqrt", "sigmoid", "sin", "sqrt", "square", "tanh"):
    _register_unary(_name)
_register_unary("neg", torch.Tensor.__neg__)


def _register_comparison(name: str) -> None:
    @register_op(*torch_callables(name, f"__{name}__"))
    def compare(flow: Flow, input: Tensor, other: Any) -> Tensor:
        return getattr(operator, name)(input, other)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _register_comparison(_name)


@register_op(*torch_callables("add", "__add__", "__radd__"))
def add(flow: Flow, input: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
    return input + (other if alpha == 1 else other * alpha)


@register_op(*torch_callables("sub", "__sub__"))
def sub(flow: Flow, input: Tensor, other: Any, *, alpha: float = 1) -> Tensor:
    return input - (other if alpha == 1 else other * alpha)


@register_op(torch.Tensor.__rsub__)
def rsub(flow: Flow, input: Tensor, other: Any) -> Tensor:
    return other - input


@register_op(*torch_callables("mul", "__mul__", "__rmul__"))
def mul(flow: Flow, input: Tensor, other: Any) -> Tensor:
    return input * other


@register_op(*torch_callables("div", "true_divide", "__truediv__"))
def div(flow: Flow, input: Tensor, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode:
        raise NotImplementedError("division with rounding")
    return input / other


@register_op(torch.Tensor.__rtruediv__)
def rdiv(flow: Flow, input: Tensor, other: Any) -> Tensor:
    return other / input


@register_op(*torch_callables("pow", "__pow__"))
def power(flow: Flow, input: Any, exponent: Any) -> Tensor:
    return flow.pow(input, exponent)


@register_op(*torch_callables("clamp", "clip"))
def clamp(flow: Flow, input: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return flow.clamp(input, min, max)


@register_op(torch.where)
def where(flow: Flow, condition: Tensor, input: Any, other: Any) -> Tensor:
    """Broadcasts all three operands first, because in a graph OneFlow aborts the process if their ranks differ."""
    tensors = [branch for branch in (input, other) if isinstance(branch, flow.Tensor)]
    dtype = tensors[0].dtype if tensors else flow.float32
    input, other = (
        branch if isinstance(branch, flow.Tensor) else full(flow, (1,), branch, dtype, condition.device)
        for branch in (input, other)
    )
    shape = tuple(torch.broadcast_shapes(*(tuple(tensor.shape) for tensor in (condition, *tensors))))
    chosen = flow.where(*(tensor.expand(*shape or (1,)) for tensor in (condition, input, other)))
    return flow.reshape(chosen, shape)


@register_op(*torch_callables("masked_fill"))
def masked_fill(flow: Flow, input: Tensor, mask: Tensor, value: float) -> Tensor:
    return where(flow, mask, value, input)


@register_op(F.silu)
def silu(flow: Flow, input: Tensor, inplace: bool = False) -> Tensor:
    return flow.nn.functional.silu(input)


@register_op(F.relu, *torch_callables("relu"))
def relu(flow: Flow, input: Tensor, inplace: bool = False) -> Tensor:
    return flow.relu(input)


@register_op(F.leaky_relu)
def leaky_relu(flow: Flow, input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return flow.nn.functional.leaky_relu(input, negative_slope)


@register_op(F.mish)
def mish(flow: Flow, input: Tensor, inplace: bool = False) -> Tensor:
    return flow.mish(input)


@register_op(F.gelu)
def gelu(flow: Flow, input: Tensor, approximate: str = "none") -> Tensor:
    return flow.gelu(input, approximate=approximate)
