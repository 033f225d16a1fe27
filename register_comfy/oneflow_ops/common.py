"""Helpers that several converters share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Flow = Any
"""The `oneflow` module."""
Tensor = Any
"""A OneFlow tensor."""


def torch_callables(*names: str) -> list[Callable[..., Any]]:
    """Returns the `torch` function and the `Tensor` method of each name, where they exist."""
    return [getattr(space, name) for name in names for space in (torch, torch.Tensor) if hasattr(space, name)]


def integers(arguments: Sequence[Any], keyword: Sequence[int] | None = None) -> tuple[int, ...]:
    """Normalises the three ways to pass sizes to torch: `f(2, 3)`, `f((2, 3))` and `f(size=(2, 3))`."""
    if keyword is not None:
        return tuple(keyword)
    return tuple(arguments[0] if len(arguments) == 1 and not isinstance(arguments[0], int) else arguments)


def per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * axes if len(values) == 1 else values


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(1, -1, *[1] * (like.ndim - 2))
