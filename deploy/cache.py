"""The recordings of all blocks, by engine, structure and key."""

from dataclasses import dataclass, field

from ..graph.bindings import Bindings
from ..graph.fallback import Reason
from ..graph.lru import LRU
from .recording import Recording

MAX_KEYS = 400
MAX_VARIANTS = 4
"""Recordings per key, which differ in a branch on the sizes, in what a patch returned or in a replaced function."""


@dataclass
class CacheEntry:
    recordings: list[Recording] = field(default_factory=list)
    is_closed: bool = False
    """Whether the block's code has raised on symbolic sizes."""
    _failure: tuple[Reason, Bindings] | None = None

    @property
    def reason(self) -> Reason | None:
        """Why no more should be recorded. It lapses when a function that the failed call used is replaced."""
        return self._failure[0] if self._failure and self._failure[1].hold() else None

    def fail(self, reason: Reason, bindings: Bindings) -> None:
        self._failure = reason, bindings

    def make_room(self) -> bool:
        if len(self.recordings) >= MAX_VARIANTS:
            self.recordings = [recording for recording in self.recordings if recording.bindings.hold()]
        return len(self.recordings) < MAX_VARIANTS and not self.is_closed


entries: LRU[CacheEntry] = LRU(MAX_KEYS, CacheEntry)
