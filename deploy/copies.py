"""Keeps all the copies of one model's weights true to those weights.

Nothing announces every write, so they are checked on the device before they are used. Inside `one_call`, a check
serves every block until untrusted code has run, since nothing else can write in between.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from ..engines.derived import DerivedWeights
from ..graph.addresses import Mirror, Samples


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
        self._samples: tuple[list[Samples], Samples] = [], Samples()
        self._mirror: tuple[list[object], Callable[[], None]] = [], lambda: None
        self._verdict: Callable[[], bool] | None = None
        self._keeps_verdict = False

    def add(self, holder: Holder, version: Hashable) -> None:
        """A block has rewritten its copies for this version. Those that have not will do so before they use them."""
        if version != self._version:
            self._version, self.are_written_in_mid_run = version, False
            self._holders.clear()
        self._holders.add(holder)

    def one_call(self) -> AbstractContextManager[None]:
        return self._scope(is_trusted=True)

    def in_doubt(self) -> AbstractContextManager[None]:
        """Around untrusted code."""
        return self._scope(is_trusted=False)

    @contextmanager
    def _scope(self, *, is_trusted: bool) -> Iterator[None]:
        outer, self._keeps_verdict, self._verdict = self._keeps_verdict, is_trusted, None
        try:
            yield
        finally:
            self._keeps_verdict, self._verdict = outer, None

    @property
    def are_checked(self) -> bool:
        return self._verdict is not None

    def start_check(self, version: Hashable) -> None:
        """It does not wait for the device."""
        if self._verdict:
            return
        holders = list(self._holders) if version == self._version else []
        if (samples := [holder.derived.samples for holder in holders]) != self._samples[0]:
            self._samples = samples, Samples.joined(samples)
        small: list = [holder.weights.copied for holder in holders if holder.weights.copied]
        if list(map(id, small)) != list(map(id, self._mirror[0])):
            pairs = [pair for table in small for pair in table.values()]
            self._mirror = small, Mirror(*zip(*pairs, strict=True)) if pairs else lambda: None
        self._mirror[1]()
        self._verdict = self._samples[1].compare()

    def finish_check(self, version: Hashable) -> bool:
        """Leaves the copies true, and gives whether they were."""
        self.start_check(version)
        assert self._verdict
        if not (were_true := self._verdict()):
            self.are_written_in_mid_run = True
            for holder in list(self._holders):
                holder.rewrite_copies()
        self._verdict = (lambda: True) if self._keeps_verdict else None
        return were_true
