"""Everything about a block that shapes its graph. Blocks with equal structures share their recordings."""

import weakref
from collections.abc import Hashable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ...graph.spec import Spec
from ...graph.tree import PLAIN

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"forward"}
_DEPTH = 4


def attributes(state: Mapping[str, Any]) -> dict[str, Any]:
    """A module's attributes without torch's own tables."""
    return {name: state[name] for name in state.keys() - _BOOKKEEPING}


class Structure:
    """An interned description, so that equal structures compare by identity."""


# A description holds no tensor and no module, so a cached recording keeps no model alive.
_structures: weakref.WeakValueDictionary[Hashable, Structure] = weakref.WeakValueDictionary()


def structure(
    modules: Mapping[str, nn.Module], code: Iterable[Mapping[str, Any]], names: list[str], weights: list[torch.Tensor]
) -> Structure:
    description: Any = (
        tuple((path, type(module), describe(module)) for path, module in modules.items()),
        tuple(_identity(member) for space in code for member in space.values() if callable(member)),
        tuple(zip(names, map(Spec.of, weights), strict=True)),
    )
    return _structures.setdefault(description, Structure())


def describe(module: nn.Module) -> Hashable:
    """A module's own attributes."""
    return _describe(attributes(vars(module)), _DEPTH)


def _describe(value: Any, depth: int) -> Hashable:
    kind: Any = type(value)
    if kind in PLAIN:
        return kind, value
    if isinstance(value, torch.Tensor):
        return torch.Tensor  # The recorder falls back for a block that uses such a tensor.
    if isinstance(value, MethodType):
        return _identity(value.__func__)
    if depth and isinstance(value, (tuple, list)):
        return kind, tuple([_describe(item, depth - 1) for item in value])
    if depth and isinstance(value, dict):
        return frozenset([(_describe(name, 0), _describe(item, depth - 1)) for name, item in value.items()])
    if depth and hasattr(value, "__dict__") and not isinstance(value, (type, FunctionType, nn.Module)):
        return kind, _describe(vars(value), depth - 1)
    return _identity(value)


def _identity(value: object) -> Hashable:
    """Equal only for the same living object. An id alone could be handed to a new one."""
    try:
        reference = weakref.ref(value)
        hash(reference)
    except TypeError:
        return id(value)
    return reference
