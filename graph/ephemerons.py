"""A weak-keyed table whose values may refer back to their keys."""

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

Value = TypeVar("Value")


class _Entries(weakref.WeakKeyDictionary[Any, Any]):
    """The entries that one anchor keeps alive. A copy or a pickle of the anchor gets none."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Entries":
        return _Entries()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class EphemeronTable(MutableMapping[Any, Value]):
    """Keeps each value for as long as its key is reachable from outside the table.

    A `WeakKeyDictionary` holds its values strongly, so a value that reaches its key is never collected. Here the value
    is stored on `anchor(key)`, an object that the key owns, and such a cycle is ordinary garbage.
    """

    def __init__(self, anchor: Callable[[Any], Any] = lambda key: key) -> None:
        self._anchor, self._attribute = anchor, f"_onediff_comfy_{id(self)}"
        self._keys: weakref.WeakSet[Any] = weakref.WeakSet()

    def _entries(self, key: Any) -> _Entries:
        state = vars(self._anchor(key))
        if not isinstance(state.get(self._attribute), _Entries):
            state[self._attribute] = _Entries()
        return state[self._attribute]

    def __getitem__(self, key: Any) -> Value:
        return self._entries(key)[key]

    def __setitem__(self, key: Any, value: Value) -> None:
        self._entries(key)[key] = value
        self._keys.add(key)

    def __delitem__(self, key: Any) -> None:
        self._keys.remove(key)
        del self._entries(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._keys))

    def __len__(self) -> int:
        return len(self._keys)


def by_module() -> EphemeronTable[Any]:
    """Returns a table keyed by `nn.Module`. Its anchor is a dict that each module owns, so none gains an attribute."""
    return EphemeronTable(lambda module: module._state_dict_hooks)
