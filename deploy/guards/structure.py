"""Describes everything about a block that shapes its graph. Blocks with equal structures share their recordings."""

import weakref
from collections.abc import Collection, Hashable, Mapping
from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from ...graph.tree import PLAIN

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"forward"}
_DEPTH = 12
_OPAQUE = (type, FunctionType, ModuleType, nn.Module, Enum)


class Structure:
    """An interned description, so that equal structures compare by identity."""


# A description holds no tensor and no module, so a cached recording keeps no model alive.
_structures: weakref.WeakValueDictionary[Hashable, Structure] = weakref.WeakValueDictionary()


def intern(description: Hashable) -> Structure:
    return _structures.setdefault(description, Structure())


class Describer:
    """Describes modules by value, and collects what it looked into, which is what a guard has to watch."""

    def __init__(self, ignored: Collection[str]) -> None:
        self._skipped = _BOOKKEEPING.union(ignored)
        self._seen: dict[int, Hashable] = {}
        self.containers: list[Collection[Any]] = []
        self.classes: dict[type, None] = {}

    def module(self, module: nn.Module) -> Hashable:
        forward = getattr(module.forward, "__func__", None)  # The instance may have one of its own.
        return self.kind(type(module)), self._value(forward, 0), self.attributes(module)

    def attributes(self, module: nn.Module) -> Hashable:
        state = vars(module)
        return self._items(state, state.keys() - self._skipped, _DEPTH)

    def kind(self, kind: type) -> Hashable:
        if id(kind) not in self._seen:
            self._seen[id(kind)] = _identity(kind)
            bases = [self.kind(base) for base in kind.__bases__ if base is not object]
            self.classes[kind], members = None, vars(kind)
            self.containers.append(members)
            names = [name for name, member in members.items() if callable(member) or not name.startswith("__")]
            # An object on a class, such as a descriptor or a type variable, is compared by identity.
            objects = {name for name in names if hasattr(members[name], "__dict__")}
            described = self._items(members, set(names) - objects, _DEPTH), self._items(members, objects, 0)
            self._seen[id(kind)] = intern((_identity(kind), *described, *bases))
        return self._seen[id(kind)]

    def _items(self, mapping: Mapping[Any, Any], names: Collection[Any], depth: int) -> Hashable:
        return frozenset([(self._value(name, 1), self._value(mapping[name], depth - 1)) for name in names])

    def _value(self, value: Any, depth: int) -> Hashable:
        kind: Any = type(value)
        if kind in PLAIN:
            return kind, value
        if isinstance(value, torch.Tensor):
            return torch.Tensor  # The recorder falls back for a block that uses such a tensor.
        if isinstance(value, MethodType):
            return _identity(value.__func__)
        if depth <= 0 or isinstance(value, _OPAQUE):
            return _identity(value)
        if isinstance(value, partial):
            return kind, self._value((value.func, value.args, value.keywords), depth)
        if isinstance(value, tuple):
            return kind, tuple([self._value(item, depth - 1) for item in value])
        if id(value) not in self._seen:
            self._seen[id(value)] = kind  # A placeholder, in case the value contains itself.
            self._seen[id(value)] = self._mutable(value, depth)
        return self._seen[id(value)]

    def _mutable(self, value: Any, depth: int) -> Hashable:
        if isinstance(value, (list, set)):
            self.containers.append(value)
            return type(value), tuple([self._value(item, depth - 1) for item in value])
        if isinstance(value, dict):
            self.containers += [value, value.keys()]
            return tuple([(self._value(name, 1), self._value(item, depth - 1)) for name, item in value.items()])
        # An object such as an attention processor, whose own attributes and code steer the block.
        if type(getattr(value, "__dict__", None)) is dict and type(value).__module__ not in ("builtins", "logging"):
            return self.kind(type(value)), self._mutable(vars(value), depth)
        return _identity(value)


def _identity(value: object) -> Hashable:
    """Returns a key that is equal only for the same living object. A bare id could be reused by a new object."""
    try:
        reference = weakref.ref(value)
        hash(reference)
    except TypeError:
        return id(value)
    return reference
