"""The global functions that recorded code names. Packs replace them at any time, and a recording must notice."""

from collections.abc import Iterator, Mapping
from operator import is_
from types import CodeType, ModuleType
from typing import Any

import torch

_METHODS = vars(torch.Tensor)


class Bindings:
    def __init__(self) -> None:
        self._found: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._scanned: dict[int, CodeType] = {}
        self._columns: tuple[Any, ...] = ((), (), ())

    def add_code(self, code: CodeType, space: dict[str, Any]) -> None:
        """`space` holds the globals of `code`."""
        if id(code) not in self._scanned:  # Hashing a code object is slow.
            self._scanned[id(code)] = code
            for binding in named(code, space):
                self._found.setdefault((id(binding[0]), binding[1]), binding)

    def update(self, other: "Bindings") -> None:
        self._found = other._found | self._found

    def are_current(self) -> bool:
        if len(self._columns[0]) != len(self._found):
            self._columns = tuple(
                zip(*[(space.get, name, value) for space, name, value in self._found.values()], strict=True)
            )
        getters, names, values = self._columns
        return all(map(is_, [get(name) for get, name in zip(getters, names, strict=True)], values))


def named(code: CodeType, space: Mapping[str, Any]) -> Iterator[tuple[Mapping[str, Any], str, Any]]:
    """Each callable or module that one of the code's names gives, in its globals or in a module that it names."""
    spaces, seen = [space], {id(space)}
    for namespace in spaces:
        for name in code.co_names:
            value = namespace.get(name)
            if isinstance(value, ModuleType) and id(vars(value)) not in seen:
                seen.add(id(vars(value)))
                spaces.append(vars(value))
            if callable(value) or isinstance(value, ModuleType):
                yield namespace, name, value
    yield from ((_METHODS, name, _METHODS.get(name)) for name in code.co_names if hasattr(torch.Tensor, name))
