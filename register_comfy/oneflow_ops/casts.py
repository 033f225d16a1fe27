"""Dtype casts and copies. Copies are no-ops, because a OneFlow graph has neither strides nor in-place writes."""

from typing import Any

import torch

from ..ops import register_op
from .common import Flow, Tensor, torch_callables


@register_op(*torch_callables("contiguous", "clone", "detach"))
def identity(flow: Flow, input: Tensor, memory_format: Any = None) -> Tensor:
    return input


@register_op(torch.Tensor.to, torch.Tensor.type, torch.Tensor.type_as)
def to(flow: Flow, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Applies only the dtype, because a recording stays on one device."""
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, flow.Tensor):
            return input.to(argument.dtype)
        if isinstance(argument, flow.dtype):
            return input.to(argument)
    return input


def _register_cast(method: str, dtype: str) -> None:
    @register_op(getattr(torch.Tensor, method))
    def cast(flow: Flow, input: Tensor, memory_format: Any = None) -> Tensor:
        return input.to(getattr(flow, dtype))


_register_cast("half", "float16")
_register_cast("bfloat16", "bfloat16")
_register_cast("float", "float32")
_register_cast("double", "float64")
_register_cast("bool", "bool")
