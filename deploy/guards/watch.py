"""Notices a change in any of thousands of containers quickly, by leaving the loops to C."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any

from torch import Tensor


class Contents:
    """The live items of some lists, sets and dicts, as one list."""

    def __init__(self, containers: Iterable[Collection[Any]]) -> None:
        containers = list(containers)
        self._empty = [container for container in containers if not container]
        self._views = [_view(container) for container in containers if container]

    def now(self) -> list[Any] | None:
        """None if a container that was empty no longer is."""
        return None if any(self._empty) else list(chain.from_iterable(self._views))


class _Anything:
    """Equal to every value. A builtin that never gives a false result is several times faster here than a method."""

    __eq__: Any = id
    __hash__: Any = None


class Watch:
    def __init__(
        self, states: list[dict[str, Any]], containers: Iterable[Collection[Any]], ignored: Collection[str]
    ) -> None:
        """The values of the `ignored` names in `states` may change."""
        anything = _Anything()
        self._states, self._contents = states, Contents(containers)
        self._copies = [{name: anything if name in ignored else state[name] for name in state} for state in states]
        self._items = self._contents.now() or []
        # A tensor of one element equals a number, which a recording would hold as a constant.
        tables: list[Any] = [*[copy.items() for copy in self._copies], enumerate(self._items)]
        self._tensors = [(at, key) for at, table in enumerate(tables) for key, v in table if isinstance(v, Tensor)]

    def holds(self) -> bool:
        items = self._contents.now()
        try:
            if self._copies != self._states or self._items != items:
                return False
        except (RuntimeError, ValueError):  # A tensor or an array was replaced, and `==` gave no single answer.
            return False
        tables: list[Any] = [*self._states, items] if self._tensors else []
        return all(isinstance(tables[at][key], Tensor) for at, key in self._tensors)


def _view(container: Collection[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container
