"""Flattens nested arguments into tensors and an *outline*: a hashable tree spec that holds everything else."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from typing import Any

import torch

from .fallback import Fallback
from .sizes import Dim, Expression, Size, evaluate

PLAIN = frozenset({type(None), type(...), bool, int, float, str, bytes, torch.dtype, torch.device, torch.memory_format})
_SEQUENCES = (tuple, list, torch.Size)
_EXPRESSION = operator.attrgetter("expression")


@dataclasses.dataclass(frozen=True)
class Constant:
    """Wraps a hashable object so that an outline accepts it as a constant and compares it by equality."""

    value: Hashable


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Wraps an object so that it is flattened as a leaf, like a tensor. `fill` returns the unwrapped object."""

    value: Any


def outline(
    value: Any,
    number: Callable[[torch.Tensor], int],
    size: Callable[[Size], Expression],
    integers: list[int] | None = None,
) -> Hashable:
    """Returns `value` with each tensor replaced by its number. Equal outlines have equal types too: 1 is not 1.0.

    Pass `integers` for a block's arguments. It collects the integers that may depend on the image size, which `fill`
    then takes from its last value. It also admits objects that have only `__slots__`.
    """
    kind: Any = type(value)
    if kind is int and integers is not None and 1 < value < 2**31:
        return _lift_integer(value, integers)
    if kind in PLAIN or kind is Constant:
        return kind, value
    if isinstance(value, torch.Tensor):
        return torch.Tensor, number(value)
    if kind is torch.Size and integers is not None:
        return kind, tuple([_lift_integer(item, integers) for item in value])
    if kind in _SEQUENCES:
        return kind, tuple([outline(item, number, size, integers) for item in value])
    if kind is Size:
        return kind, size(value)
    if kind is Leaf:
        return torch.Tensor, number(value.value)
    if isinstance(value, Enum):
        return kind, value
    if (fields := value if kind is dict else _fields(value, takes_objects=integers is not None)) is None:
        raise Fallback(f"a {kind.__name__} is passed in or out, and a graph cannot follow it")
    return kind, tuple([(name, outline(item, number, size, integers)) for name, item in fields.items()])


def _lift_integer(value: int, integers: list[int]) -> Hashable:
    integers.append(value)
    return Size, Dim(-1, len(integers) - 1)


def _fields(value: Any, *, takes_objects: bool) -> dict[str, Any] | None:
    """Returns the fields of a dataclass or, with `takes_objects`, of an object with only `__slots__`. Else None.

    Such an object can hold nothing else, and is seldom more than its values.
    """
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if takes_objects and type(value).__bases__ == (object,) and not hasattr(value, "__dict__"):
        return {name: getattr(value, name) for name in getattr(value, "__slots__", ()) if hasattr(value, name)} or None
    return None


def flatten(
    value: Any, size: Callable[[Size], Any] = _EXPRESSION, integers: list[int] | None = None
) -> tuple[Hashable, list[torch.Tensor]]:
    """Returns the outline of `value` and its tensors. A tensor that appears twice gets one number."""
    seen: dict[int, tuple[int, torch.Tensor]] = {}
    shape = outline(value, lambda tensor: seen.setdefault(id(tensor), (len(seen), tensor))[0], size, integers)
    return shape, [tensor for _, tensor in seen.values()]


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Returns the tensors in nested tuples, lists and dicts. Other objects are skipped."""
    if isinstance(value, (tuple, list, dict)):
        return [t for item in (value.values() if isinstance(value, dict) else value) for t in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def fill(shape: Any, values: Sequence[Any] | dict[int, Any]) -> Any:
    """Rebuilds a value from its outline and its tensors. Symbolic sizes come back as plain numbers."""
    kind, content = shape
    if kind is torch.Tensor:
        return values[content]
    if kind in PLAIN or kind is Constant:
        return content
    if kind in _SEQUENCES:
        return kind([fill(item, values) for item in content])
    if kind is Size:
        return evaluate(content, values)
    if issubclass(kind, Enum):
        return content
    fields = {name: fill(item, values) for name, item in content}
    if kind is dict or dataclasses.is_dataclass(kind):
        return fields if kind is dict else kind(**fields)  # type: ignore[operator]
    made = object.__new__(kind)
    for name, item in fields.items():
        object.__setattr__(made, name, item)
    return made


def concrete(value: Any) -> Any:
    """Returns `value` with a plain number for each `Size`. A container that holds none is not copied."""
    kind: Any = type(value)
    if kind is Size:
        return value.value
    if kind in _SEQUENCES or kind is slice:
        items = value if kind is not slice else (value.start, value.stop, value.step)
        made = [concrete(item) for item in items]
        same = all(new is old for new, old in zip(made, items, strict=True))
        return value if same else slice(*made) if kind is slice else kind(made)
    if kind is dict or hasattr(kind, "__dataclass_fields__"):
        fields = value if kind is dict else {f.name: getattr(value, f.name) for f in dataclasses.fields(kind)}
        changed = {name: new for name, old in fields.items() if (new := concrete(old)) is not old}
        if changed:
            return value | changed if kind is dict else dataclasses.replace(value, **changed)
    return value
