"""The recordings of all blocks, by engine, structure and key."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ...graph.bindings import Bindings
from ...graph.fallback import Reason
from ...graph.lru import LRU
from .recording import Recording

MAX_KEYS = 400
MAX_VARIANTS = 4
"""The most recordings per key. They differ in a branch on sizes, in a patch's result or in a replaced function."""


@dataclass
class CacheEntry:
    """The recordings for one cache key, and the last failure to make one."""

    recordings: list[Recording] = field(default_factory=list)
    is_closed: bool = False
    """Whether the entry takes no more recordings, as after the block's code has raised on symbolic sizes."""
    _failure: tuple[Reason, Bindings, Hashable] | None = None

    def reason(self, version: Hashable) -> Reason | None:
        """Returns the cached reason not to record again, or None.

        The cause may be temporary, so it expires with the run, or when a function that the block used is replaced.
        """
        reason, bindings, failed_in = self._failure or (None, Bindings(), None)
        return reason if failed_in == version and bindings.are_current() else None

    def fail(self, reason: Reason, bindings: Bindings, version: Hashable) -> None:
        self._failure = reason, bindings, version

    def make_room(self) -> bool:
        if len(self.recordings) >= MAX_VARIANTS:
            self.recordings = [recording for recording in self.recordings if recording.bindings.are_current()]
        return len(self.recordings) < MAX_VARIANTS and not self.is_closed


entries: LRU[CacheEntry] = LRU(MAX_KEYS, CacheEntry)
