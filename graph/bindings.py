"""Guards the global functions that recorded code refers to, since packs may replace them at any time."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

import torch

from .swap import Interception

_METHODS = vars(torch.Tensor)
_ABSENT = object()


class Bindings:
    """A snapshot of global names and their values. `are_current` returns whether none has been rebound.

    Values are held weakly: recordings outlive their model, and a pack's replacement may be a closure over it.
    """

    def __init__(self) -> None:
        self._found: dict[tuple[int, str], tuple[Mapping[str, Any], str, Callable[[], Any]]] = {}
        self._scanned: dict[int, CodeType] = {}
        self._bindings: list[tuple[Callable[..., Any], str, Callable[[], Any]]] = []

    def add_code(self, code: CodeType, space: dict[str, Any]) -> None:
        """Adds the globals that `code` refers to. `space` is its global namespace."""
        if id(code) not in self._scanned:  # Hashing a code object is slow.
            self._scanned[id(code)] = code
            for namespace, name, value in named(code, space):
                if (id(namespace), name) not in self._found:
                    self._found[id(namespace), name] = namespace, name, _reference(value)

    def update(self, other: "Bindings") -> None:
        self._found = other._found | self._found

    def are_current(self) -> bool:
        if len(self._bindings) != len(self._found):
            self._bindings = [(space.get, name, reference) for space, name, reference in self._found.values()]
        # A dead reference gives None, which a pack may also have put in the function's place.
        return not [1 for get, name, old in self._bindings if (now := get(name, _ABSENT)) is not old() or now is None]


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return itertools.repeat(value).__next__


def named(code: CodeType, space: Mapping[str, Any]) -> Iterator[tuple[Mapping[str, Any], str, Any]]:
    """Yields (namespace, name, value) for each callable, module and tensor method that `code` may refer to.

    Names are looked up in the globals `space`, and in every module that is found that way.
    """
    spaces, seen = [space], {id(space)}
    for namespace in spaces:
        for name in code.co_names:
            value = namespace.get(name)
            value = value.original if type(value) is Interception else value
            if isinstance(value, ModuleType) and id(vars(value)) not in seen:
                seen.add(id(vars(value)))
                spaces.append(vars(value))
            if callable(value) or isinstance(value, ModuleType):
                yield namespace, name, value
    methods = [name for name in code.co_names if hasattr(torch.Tensor, name)]
    yield from ((_METHODS, name, _METHODS.get(name, _ABSENT)) for name in methods)
