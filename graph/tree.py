"""Splitting nested arguments into tensors and a hashable outline of everything else."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .fallback import Fallback

PLAIN = frozenset(
    {type(None), type(...), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device, torch.memory_format}
)


@dataclasses.dataclass(frozen=True)
class Constant:
    """Lets an object that is not a plain value through, to be compared as it is."""

    value: Hashable


def outline(value: Any, number: Callable[[torch.Tensor], int]) -> Hashable:
    """`value` with each tensor replaced by its number. Equal outlines mean equal types too: 1 is not 1.0."""
    kind: Any = type(value)
    if kind in PLAIN or kind is Constant:
        return kind, value
    if isinstance(value, torch.Tensor):
        return torch.Tensor, number(value)
    if kind is tuple or kind is list:
        return kind, tuple([outline(item, number) for item in value])
    if kind is dict:
        return kind, tuple([(name, outline(item, number)) for name, item in value.items()])
    if dataclasses.is_dataclass(kind):
        made: Any = kind, tuple((f.name, outline(getattr(value, f.name), number)) for f in dataclasses.fields(kind))
        return made
    raise Fallback(f"a {kind.__name__} is passed in or out, and a graph cannot follow it")


def flatten(value: Any) -> tuple[Hashable, list[torch.Tensor]]:
    """The outline and its tensors. A tensor that appears twice gets one number."""
    tensors: list[torch.Tensor] = []

    def number(tensor: torch.Tensor) -> int:
        for index, seen in enumerate(tensors):
            if seen is tensor:
                return index
        tensors.append(tensor)
        return len(tensors) - 1

    return outline(value, number), tensors


def fill(shape: Any, tensors: Sequence[Any] | dict[int, Any]) -> Any:
    """The inverse of `outline`."""
    kind, content = shape
    if kind is torch.Tensor:
        return tensors[content]
    if kind in PLAIN or kind is Constant:
        return content
    if kind is tuple or kind is list:
        return kind([fill(item, tensors) for item in content])
    fields = {name: fill(item, tensors) for name, item in content}
    return fields if kind is dict else kind(**fields)
