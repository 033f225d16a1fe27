"""The table from torch operations to their OneFlow converters."""

from collections.abc import Callable
from typing import Any, TypeVar

Converter = Callable[..., Any]
_C = TypeVar("_C", bound=Converter)

_converters: dict[Callable[..., Any], Converter] = {}


def register_op(*functions: Callable[..., Any]) -> Callable[[_C], _C]:
    """Registers a OneFlow converter for the given torch callables, replacing any earlier one.

        @register_op(torch.hypot, torch.Tensor.hypot)
        def hypot(flow, input, other):
            return flow.sqrt(input * input + other * other)

    A converter receives the `oneflow` module and then the call's own arguments, with OneFlow's tensors, dtypes and
    devices for torch's. It must not write in place, and raises `NotImplementedError` for arguments that it cannot
    honour. Registering also vouches that the operation depends on its arguments alone.
    """
    if not functions or not all(map(callable, functions)):
        raise TypeError("register_op takes one or more torch callables, as in @register_op(torch.hypot)")

    def decorate(converter: _C) -> _C:
        _converters.update(dict.fromkeys(functions, converter))
        return converter

    return decorate


def converter_for(function: Callable[..., Any]) -> Converter | None:
    return _converters.get(function)


def is_registered(function: Callable[..., Any]) -> bool:
    return function in _converters
