"""Keeps all the copies of one model's weights true to those weights.

Nothing announces every write, so their sources are hashed in full on the device before they are used. Inside
`one_call`, one check serves every block until untrusted code has run. From then on each piece verifies its own sources,
so that a call still reads each weight about once.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from ...engines.derived import DerivedWeights
from ...graph.addresses import Mirror
from ...graph.checksums import Checksums


class Holder(Protocol):
    """A module's binding."""

    derived: DerivedWeights
    weights: Any

    def rewrite_copies(self) -> None: ...


class Copies:
    def __init__(self) -> None:
        self.are_written_in_mid_run = False
        self._version: Hashable = None
        self._holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._checksums: tuple[list[Checksums], Checksums] = [], Checksums()
        self._mirror: tuple[list[object], Callable[[], None]] = [], lambda: None
        self._verdict: Callable[[], bool] | None = None
        self._keeps_verdict = self._has_met_untrusted_code = False

    def add(self, holder: Holder, version: Hashable) -> None:
        """A block has rewritten its copies for this version. Those that have not will do so before they use them."""
        if version != self._version:
            self._version, self.are_written_in_mid_run = version, False
            self._holders.clear()
        self._holders.add(holder)

    @contextmanager
    def one_call(self) -> Iterator[None]:
        outer, self._has_met_untrusted_code = self._has_met_untrusted_code, False
        try:
            with self._scope(is_trusted=True):
                yield
        finally:
            self._has_met_untrusted_code = outer

    def in_doubt(self) -> AbstractContextManager[None]:
        """Around untrusted code."""
        self._has_met_untrusted_code = True
        return self._scope(is_trusted=False)

    @contextmanager
    def _scope(self, *, is_trusted: bool) -> Iterator[None]:
        outer, self._keeps_verdict, self._verdict = self._keeps_verdict, is_trusted, None
        try:
            yield
        finally:
            self._keeps_verdict, self._verdict = outer, None

    def prepare(self, holder: Holder, positions: Sequence[int], version: Hashable, *, has_copies: bool) -> None:
        """Brings up to date what a piece reads: its mirrored small weights, and the copies of those at `positions`."""
        if has_copies and not self._has_met_untrusted_code:
            self.finish_check(version)
        elif not self._verdict:
            holder.weights.refresh(positions)
            if has_copies:
                names = frozenset([holder.weights.names[at] for at in positions if at < len(holder.weights.names)])
                if not holder.derived.checksums(names).compare()():
                    holder.rewrite_copies()

    def start_check(self, version: Hashable) -> None:
        """Starts to verify every block's copies, without waiting for the device."""
        if self._verdict:
            return
        holders = list(self._holders) if version == self._version else []
        if (checksums := [holder.derived.checksums() for holder in holders]) != self._checksums[0]:
            self._checksums = checksums, Checksums.joined(checksums)
        small: list = [holder.weights.copied for holder in holders if holder.weights.copied]
        if list(map(id, small)) != list(map(id, self._mirror[0])):
            pairs = [pair for table in small for pair in table.values()]
            self._mirror = small, Mirror(*zip(*pairs, strict=True)) if pairs else lambda: None
        self._mirror[1]()
        self._verdict = self._checksums[1].compare()

    def finish_check(self, version: Hashable) -> bool:
        """Refreshes stale copies. Returns False if any was stale."""
        self.start_check(version)
        assert self._verdict
        if not (were_true := self._verdict()):
            self.are_written_in_mid_run = True
            for holder in list(self._holders):
                holder.rewrite_copies()
        self._verdict = (lambda: True) if self._keeps_verdict else None
        return were_true
