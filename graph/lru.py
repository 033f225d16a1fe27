"""A dict that forgets what was used least recently."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class LRU(Generic[Entry]):
    def __init__(self, capacity: int, empty: Callable[[], Entry]) -> None:
        self._capacity, self._empty = capacity, empty
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()

    def __getitem__(self, key: Hashable) -> Entry:
        """The entry for `key`, which starts out empty."""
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
