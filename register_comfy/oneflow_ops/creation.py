"""Tensor factories."""

from typing import Any

import torch

from ..ops import register_op
from .common import Flow, Tensor, integers


@register_op(torch.arange)
def arange(flow: Flow, *bounds: float, dtype: Any = None, device: Any = None, **named: float) -> Tensor:
    names = ("end",) if len(bounds) == 1 and "end" not in named else ("start", "end", "step")
    given = {"start": 0, "step": 1, **dict(zip(names, bounds, strict=False)), **named}
    start, end, step = given["start"], given["end"], given["step"]
    is_integer = all(isinstance(bound, int) for bound in (start, end, step))
    steps = flow.arange(start, end, step, dtype=flow.int64 if is_integer else flow.float64, device=device)
    return steps.to(dtype or (flow.int64 if is_integer else flow.float32))


@register_op(torch.full)
def full(flow: Flow, size: Any, fill_value: float, dtype: Any = None, device: Any = None) -> Tensor:
    inferred = {bool: flow.bool, int: flow.int64, float: flow.float32}[type(fill_value)]
    return flow._C.constant(tuple(size), fill_value, dtype=dtype or inferred, device=device or flow.device("cpu"))


@register_op(torch.full_like)
def full_like(flow: Flow, input: Tensor, fill_value: float, dtype: Any = None, device: Any = None) -> Tensor:
    return full(flow, input.shape, fill_value, dtype or input.dtype, input.device)


def _register_constant(name: str, value: float) -> None:
    @register_op(getattr(torch, name))
    def constant(flow: Flow, *sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Tensor:
        return full(flow, integers(sizes, size), value, dtype, device)

    @register_op(getattr(torch, f"{name}_like"))
    def like(flow: Flow, input: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
        return full_like(flow, input, value, dtype)

    @register_op(getattr(torch.Tensor, f"new_{name}"))
    def new(flow: Flow, input: Tensor, *sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Tensor:
        return full(flow, integers(sizes, size), value, dtype or input.dtype, input.device)


_register_constant("zeros", 0.0)
_register_constant("ones", 1.0)
