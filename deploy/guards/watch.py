"""Notices a change in any of thousands of containers within a millisecond, by leaving the loops to C."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain, compress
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


class Watch:
    def __init__(
        self, states: list[Mapping[str, Any]], containers: Iterable[Collection[Any]], ignored: Collection[str]
    ) -> None:
        """The values of the `ignored` names in `states` may change."""
        self._contents = Contents([*states, *containers])
        items = self._contents.now() or []
        self._watched = [name not in ignored for state in states for name in state]
        self._watched += [True] * (len(items) - len(self._watched))
        self._saved = list(compress(items, self._watched))
        # A tensor of one element equals a number, which a recording would hold as a constant.
        self._tensors = [at for at, item in enumerate(items) if self._watched[at] and isinstance(item, Tensor)]

    def holds(self) -> bool:
        items = self._contents.now()
        if items is None or len(items) != len(self._watched):
            return False
        if self._tensors and not all(isinstance(items[at], Tensor) for at in self._tensors):
            return False
        try:
            return list(compress(items, self._watched)) == self._saved
        except (RuntimeError, ValueError):  # A tensor or an array was replaced, and `==` gave no single answer.
            return False


def _view(container: Collection[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container
