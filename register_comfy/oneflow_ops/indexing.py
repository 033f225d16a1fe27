"""Indexing, slicing and splitting."""

import itertools
import operator
from typing import Any

import torch

from ..ops import register_op
from .common import Flow, Tensor, torch_callables


@register_op(operator.getitem)
def item(flow: Flow, results: Any, index: Any) -> Tensor:
    return results[index] if isinstance(results, (tuple, list)) else getitem(flow, results, index)


@register_op(torch.Tensor.__getitem__)
def getitem(flow: Flow, input: Tensor, index: Any) -> Tensor:
    """Lowers basic indexing to one slice and one reshape, with the bounds computed by Python's rules."""
    indices = list(index) if isinstance(index, tuple) else [index]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in indices):
        raise NotImplementedError("indexing with anything but numbers and slices")
    rest = [slice(None)] * (input.ndim - sum(type(part) in (int, slice) for part in indices))
    at = indices.index(...) if ... in indices else len(indices)
    indices[at : at + 1] = rest

    sizes, kept, shape = iter(input.shape), [], []
    for part in indices:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            kept.append(range(next(sizes))[part])
            shape.append(len(kept[-1]))
        else:
            position = part % next(sizes)
            kept.append(range(position, position + 1))
    if [len(span) for span in kept] != list(input.shape):
        input = flow.slice(input, [(span.start, span.stop, span.step) for span in kept])
    return input if shape == list(input.shape) else flow.reshape(input, tuple(shape))


@register_op(*torch_callables("narrow"))
def narrow(flow: Flow, input: Tensor, dim: int, start: int, length: int) -> Tensor:
    return flow.narrow(input, dim, start % input.shape[dim], length)


@register_op(*torch_callables("split"))
def split(flow: Flow, input: Tensor, split_size: Any, dim: int = 0) -> list[Tensor]:
    total = input.shape[dim]
    if isinstance(split_size, int):
        split_size = [min(split_size, total - start) for start in range(0, total, split_size)]
    starts = itertools.accumulate(split_size, initial=0)
    return [flow.narrow(input, dim, start, length) for start, length in zip(starts, split_size, strict=False)]


@register_op(*torch_callables("chunk"))
def chunk(flow: Flow, input: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return split(flow, input, -(-input.shape[dim] // chunks), dim)


@register_op(*torch_callables("unbind"))
def unbind(flow: Flow, input: Tensor, dim: int = 0) -> list[Tensor]:
    return [flow.squeeze(part, dim) for part in split(flow, input, 1, dim)]
