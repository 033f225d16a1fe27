"""A bounded `defaultdict` that evicts the least recently used entry."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class LRU(Generic[Entry]):
    def __init__(self, capacity: int, empty: Callable[[], Entry]) -> None:
        self._capacity, self._empty = capacity, empty
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()

    def __getitem__(self, key: Hashable) -> Entry:
        """Returns the entry for `key`, creating an empty one on a miss, and marks it as recently used."""
        entry = self._entries.pop(key, None)
        self[key] = entry = self._empty() if entry is None else entry
        return entry

    def __setitem__(self, key: Hashable, entry: Entry) -> None:
        self._entries[key] = entry
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)

    def __len__(self) -> int:
        return len(self._entries)

    def values(self) -> Iterable[Entry]:
        return self._entries.values()

    def clear(self) -> None:
        self._entries.clear()
