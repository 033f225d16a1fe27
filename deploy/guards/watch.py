"""Notices a change in any of thousands of containers within a millisecond, by leaving the loops to C."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any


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
    def __init__(self, containers: Iterable[Collection[Any]]) -> None:
        self._contents = Contents(containers)
        self._saved = self._contents.now()

    def holds(self) -> bool:
        try:
            return self._contents.now() == self._saved
        except (RuntimeError, ValueError):  # A tensor or an array was replaced, and `==` gave no single answer.
            return False


def containers_in(values: Iterable[Any]) -> Iterator[Collection[Any]]:
    for value in values:
        if isinstance(value, dict):
            yield from (value, value.keys())
        elif isinstance(value, (list, set)):
            yield value
            yield from containers_in(item for item in value if item is not value)


def _view(container: Collection[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container
