"""The recordings of all blocks, by engine, structure and key."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ...graph.bindings import Bindings
from ...graph.fallback import Reason
from ...graph.lru import LRU
from .recording import Recording

MAX_KEYS = 400
MAX_VARIANTS = 4
"""Recordings per key, which differ in a branch on the sizes, in what a patch returned or in a replaced function."""


@dataclass
class CacheEntry:
    recordings: list[Recording] = field(default_factory=list)
    is_closed: bool = False
    """Whether the block's code has raised on symbolic sizes."""
    _failure: tuple[Reason, Bindings, Hashable] | None = None

    def reason(self, version: Hashable) -> Reason | None:
        """Why no more should be recorded.

        The cause may lie in the circumstances, so it lapses with the run, or when a function that it used is replaced.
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
