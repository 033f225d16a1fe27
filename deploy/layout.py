"""Engines hand channels-last tensors from block to block. All other code gets the layout that stock gives it."""

from typing import Any

import torch

from ..graph.layout import is_channels_last


def stock_layout(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and is_channels_last(value):
        return value.contiguous()
    return value


def stock_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the arguments with channels-last tensors made contiguous. A tensor passed twice stays one tensor."""
    laid = {id(value): stock_layout(value) for value in (*args, *kwargs.values())}
    return tuple(laid[id(value)] for value in args), {name: laid[id(value)] for name, value in kwargs.items()}
