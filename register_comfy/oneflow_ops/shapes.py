"""Reshaping, reordering and joining."""

from collections.abc import Sequence
from typing import Any

import torch

from ..ops import register_op
from .common import Flow, Tensor, integers, torch_callables


@register_op(*torch_callables("reshape", "view"))
def reshape(flow: Flow, input: Tensor, *sizes: Any, shape: Any = None, size: Any = None) -> Tensor:
    if any(isinstance(item, flow.dtype) for item in sizes):
        raise NotImplementedError("a view as another type")
    return flow.reshape(input, integers(sizes, size if shape is None else shape))


@register_op(torch.Tensor.view_as, torch.Tensor.reshape_as)
def reshape_as(flow: Flow, input: Tensor, other: Tensor) -> Tensor:
    return flow.reshape(input, tuple(other.shape))


@register_op(*torch_callables("flatten"))
def flatten(flow: Flow, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    return flow.flatten(input, start_dim, end_dim)


@register_op(*torch_callables("unflatten"))
def unflatten(flow: Flow, input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    shape, dim = tuple(input.shape), dim % input.ndim
    return flow.reshape(input, (*shape[:dim], *sizes, *shape[dim + 1 :]))


@register_op(*torch_callables("unsqueeze"))
def unsqueeze(flow: Flow, input: Tensor, dim: int) -> Tensor:
    return flow.unsqueeze(input, dim)


@register_op(*torch_callables("squeeze"))
def squeeze(flow: Flow, input: Tensor, dim: Any = None) -> Tensor:
    axes = range(input.ndim) if dim is None else [axis % input.ndim for axis in integers([dim])]
    return flow.reshape(input, tuple(size for axis, size in enumerate(input.shape) if size != 1 or axis not in axes))


@register_op(*torch_callables("permute"))
def permute(flow: Flow, input: Tensor, *axes: Any, dims: Any = None) -> Tensor:
    return flow.permute(input, [axis % input.ndim for axis in integers(axes, dims)])


@register_op(*torch_callables("transpose"))
def transpose(flow: Flow, input: Tensor, dim0: int, dim1: int) -> Tensor:
    return flow.transpose(input, dim0, dim1)


@register_op(*torch_callables("t"))
def t(flow: Flow, input: Tensor) -> Tensor:
    return flow.transpose(input, 0, -1)


@register_op(*torch_callables("movedim"))
def movedim(flow: Flow, input: Tensor, source: Any, destination: Any) -> Tensor:
    return flow.movedim(input, source, destination)


@register_op(torch.Tensor.expand)
def expand(flow: Flow, input: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    return input.expand(*integers(sizes, size))


@register_op(torch.Tensor.expand_as)
def expand_as(flow: Flow, input: Tensor, other: Tensor) -> Tensor:
    return input.expand(*other.shape)


@register_op(torch.Tensor.repeat)
def repeat(flow: Flow, input: Tensor, *counts: Any, repeats: Any = None) -> Tensor:
    return input.repeat(*integers(counts, repeats))


@register_op(*torch_callables("repeat_interleave"))
def repeat_interleave(
    flow: Flow, input: Tensor, repeats: int, dim: int | None = None, output_size: Any = None
) -> Tensor:
    if dim is None:
        input, dim = flow.flatten(input), 0
    shape, dim = tuple(input.shape), dim % input.ndim
    return flow.unsqueeze(input, dim + 1).expand(*shape[: dim + 1], repeats, *shape[dim + 1 :]).flatten(dim, dim + 1)


@register_op(torch.cat, torch.concat)
def cat(flow: Flow, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return flow.cat(list(tensors), dim)


@register_op(torch.stack)
def stack(flow: Flow, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return flow.cat([flow.unsqueeze(tensor, dim) for tensor in tensors], dim)
