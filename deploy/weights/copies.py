"""Keeps the copies derived from one model's weights in sync with those weights.

Not every write is announced, so the source weights are hashed in full on the device before a copy is used. Inside
`one_call`, one check serves every block until untrusted code has run. From then on each subgraph verifies its own
sources, so that a call still reads each weight about once.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from ...engines.derived import DerivedWeights
from ...graph.addresses import Mirror
from ...graph.checksums import Checksums


class CopyOwner(Protocol):
    """The part of a block's `Binding` that owns weight copies."""

    derived: DerivedWeights
    weights: Any

    def rewrite_copies(self) -> None: ...


class Copies:
    """Verifies the weight copies of all of a model's blocks together, and has stale ones rewritten."""

    def __init__(self) -> None:
        self.weights_changed_during_run = False
        self._version: Hashable = None
        self._owners: weakref.WeakSet[CopyOwner] = weakref.WeakSet()
        self._checksums: tuple[list[Checksums], Checksums] = [], Checksums()
        self._mirror: tuple[list[object], Callable[[], None]] = [], lambda: None
        self._pending_check: Callable[[], bool] | None = None
        self._reuses_check = self._has_met_untrusted_code = False

    def add(self, owner: CopyOwner, version: Hashable) -> None:
        """Registers a block whose copies are current for `version`. The others rewrite theirs before using them."""
        if version != self._version:
            self._version, self.weights_changed_during_run = version, False
            self._owners.clear()
        self._owners.add(owner)

    @contextmanager
    def one_call(self) -> Iterator[None]:
        outer, self._has_met_untrusted_code = self._has_met_untrusted_code, False
        try:
            with self._scope(is_trusted=True):
                yield
        finally:
            self._has_met_untrusted_code = outer

    def untrusted_scope(self) -> AbstractContextManager[None]:
        """Returns the context for running untrusted code, which may write to weights and so voids the last check."""
        self._has_met_untrusted_code = True
        return self._scope(is_trusted=False)

    @contextmanager
    def _scope(self, *, is_trusted: bool) -> Iterator[None]:
        outer, self._reuses_check, self._pending_check = self._reuses_check, is_trusted, None
        try:
            yield
        finally:
            self._reuses_check, self._pending_check = outer, None

    def prepare(self, owner: CopyOwner, positions: Sequence[int], version: Hashable, *, has_copies: bool) -> None:
        """Refreshes what a subgraph reads: its mirrored small weights, and the copies of those at `positions`."""
        if has_copies and not self._has_met_untrusted_code:
            self.finish_check(version)
        elif not self._pending_check:
            owner.weights.refresh(positions)
            if has_copies:
                names = frozenset([owner.weights.names[at] for at in positions if at < len(owner.weights.names)])
                if not owner.derived.checksums(names).compare()():
                    owner.rewrite_copies()

    def start_check(self, version: Hashable) -> None:
        """Starts to verify every block's copies, without waiting for the device."""
        if self._pending_check:
            return
        owners = list(self._owners) if version == self._version else []
        if (checksums := [owner.derived.checksums() for owner in owners]) != self._checksums[0]:
            self._checksums = checksums, Checksums.joined(checksums)
        small: list = [owner.weights.copied for owner in owners if owner.weights.copied]
        if list(map(id, small)) != list(map(id, self._mirror[0])):
            pairs = [pair for table in small for pair in table.values()]
            self._mirror = small, Mirror(*zip(*pairs, strict=True)) if pairs else lambda: None
        self._mirror[1]()
        self._pending_check = self._checksums[1].compare()

    def finish_check(self, version: Hashable) -> bool:
        """Refreshes stale copies. Returns False if any was stale."""
        self.start_check(version)
        assert self._pending_check
        if not (were_current := self._pending_check()):
            self.weights_changed_during_run = True
            for owner in list(self._owners):
                owner.rewrite_copies()
        self._pending_check = (lambda: True) if self._reuses_check else None
        return were_current
