"""Detects a change in any of thousands of containers quickly, by leaving the loops to C."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from operator import eq, itemgetter
from typing import Any

from torch import Tensor, nn

_READ_BY_A_CALL = {"training", "_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}
_UNREAD = frozenset(vars(nn.Module())) - _READ_BY_A_CALL
"""Module attributes that only backward passes and state dicts read. They are half of a module's attributes."""


class Contents:
    """A view of the current items of several lists, sets and dicts."""

    def __init__(self, containers: Iterable[Collection[Any]]) -> None:
        containers = list(containers)
        self._empty = [container for container in containers if not container]
        self._views = [_view(container) for container in containers if container]

    def now(self) -> list[Any] | None:
        """Returns all the items as one list, or None if a container that was empty no longer is."""
        return None if any(self._empty) else list(chain.from_iterable(self._views))


class _SameKeys:
    """A snapshot of dicts with the same keys. Fetching tuples is several times faster than comparing the dicts."""

    def __init__(self, states: list[dict[str, Any]], ignored: Collection[str]) -> None:
        names = [name for name in states[0] if name not in _UNREAD]
        self._states, self._length = states, {len(states[0])}
        self._values = _getter([name for name in names if name not in ignored])
        self._ignored = _getter([name for name in names if name in ignored])
        self._saved = list(map(self._values, states))

    def holds(self) -> bool:
        """Returns whether the dicts are unchanged. Raises `KeyError` if a key is gone."""
        states = self._states
        if not all(map(eq, map(self._values, states), self._saved)):
            return False
        deque(map(self._ignored, states), 0)  # With every name in place, an added one shows in the length.
        return set(map(len, states)) == self._length


class Watch:
    """A shallow snapshot of attribute dicts and containers. `holds` returns whether they are unchanged."""

    def __init__(
        self, states: list[dict[str, Any]], containers: Iterable[Collection[Any]], ignored: Collection[str]
    ) -> None:
        """The values of the `ignored` names in `states` may change."""
        by_names = defaultdict(list)
        for state in states:
            by_names[tuple(state)].append(state)
        self._groups, self._contents = [_SameKeys(group, ignored) for group in by_names.values()], Contents(containers)
        self._items = self._contents.now() or []
        # A tensor of one element equals a number, which a recording would hold as a constant.
        self._tensors = [(s, k) for s in states for k, v in s.items() if k not in ignored and isinstance(v, Tensor)]
        self._tensor_items = [at for at, item in enumerate(self._items) if isinstance(item, Tensor)]

    def holds(self) -> bool:
        items: Any = self._contents.now()
        try:
            if self._items != items or not all(map(_SameKeys.holds, self._groups)):
                return False
        except (KeyError, RuntimeError, ValueError):  # `==` gives no single answer for a replaced tensor or array.
            return False
        tensors = [state[name] for state, name in self._tensors] + [items[at] for at in self._tensor_items]
        return all(isinstance(tensor, Tensor) for tensor in tensors)


def _getter(names: Sequence[str]) -> Callable[[dict[str, Any]], Any]:
    """Returns an `itemgetter` that always yields a tuple, since tuples compare by identity first, as a NaN needs."""
    if not names:
        return type
    return itemgetter(*names) if len(names) > 1 else itemgetter(*names, *names)


def _view(container: Collection[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, Mapping) else container
