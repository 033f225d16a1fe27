"""The deployable module, which runs one block. Each call goes through these steps:

1. Guard: the block's attributes, code and weight addresses must be what its replays were made for.
2. Replay a recording that has the call's key, if there is one.
3. Otherwise record one eager call, and check the engine's first result against it.
4. Fall back to the block's own code if any step gives a reason to, and report that reason.
"""

import logging
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.derived import DerivedWeights
from ..graph.fallback import Fallback, Reason, first_line
from ..graph.recorder import Recorder
from ..register_comfy.pure_ops import is_pure
from .call import Call
from .context import Context
from .guards.check import check, is_finite
from .guards.guard import Guard, check_circumstances, check_devices
from .journal import Journal, PatchFailed
from .layout import stock_arguments
from .lru import LRU
from .onediff import DeployableModule
from .recording import Diverged, Recording, Replay
from .report import Report

log = logging.getLogger("onediff_comfy")

MAX_VARIANTS = 4
"""Recordings per key that differ only in what a patch returned."""
MAX_KEYS_PER_BLOCK = 12
MAX_KEYS = 400
_TOO_LARGE_TO_COPY = 256 << 20
_KEEPS_STATE = Reason("the block changes its own state when it is called")


@dataclass
class CacheEntry:
    """The recordings of one structure under one key, and the reason if no more should be made."""

    recordings: list[Recording] = field(default_factory=list)
    reason: Reason | None = None


cache: LRU[CacheEntry] = LRU(MAX_KEYS, CacheEntry)


class DeployableBlock(DeployableModule):
    def __init__(self, module: nn.Module, context: Context, name: str = "module") -> None:
        super().__init__()
        self.module, self.context, self.name = module, context, name
        self._guard: Guard | None = None
        self._keeps_state = False
        self._derived = DerivedWeights()
        self._replays: LRU[dict[Recording, Replay]] = LRU(MAX_KEYS_PER_BLOCK, dict)

    @property
    def report(self) -> Report:
        return self.context.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.run(self.context.policy.call(self.module, args, kwargs))
        except Fallback as fallback:
            self._report_fallback(fallback.reason)
        if self.context.policy.channels_last:
            args, kwargs = stock_arguments(args, kwargs)
        return self.module(*args, **kwargs)

    def run(self, call: Call) -> Any:
        """Raises `Fallback` only if none of the block's code has run."""
        self.context.policy.poll()
        guard, weights = self._guarded(call)
        entry = self._entry(call, guard)
        if entry.reason and not entry.recordings:
            raise Fallback(entry.reason)
        try:
            return call.finish(self._outcome(call, entry, guard, weights))
        except PatchFailed as failure:
            raise failure.error from failure.error.__cause__

    def catch_up(self) -> bool:
        """Brings what is derived from the weights up to date. False if the block has changed in another way."""
        guard = self._guard
        if guard is None or guard.reason or (weights := guard.weights(self.context.version)) is None:
            return False
        self._derived.follow(self.context.version, zip(guard.names, weights, strict=True))
        return True

    def weights(self) -> list[Tensor]:
        weights = self._guard.weights_in_place() if self._guard else None
        if weights is None:
            raise LookupError(f"the weights of {self.name} have moved")
        return weights

    def _guarded(self, call: Call) -> tuple[Guard, list[Tensor]]:
        if self._keeps_state:
            raise Fallback(_KEEPS_STATE)
        weights = self._guard.weights(self.context.version) if self._guard else None
        if self._guard is None or weights is None:
            self._forget()
            self._guard, trust = None, self.context.policy.trust
            # Hooks often keep tensors on the block, so a guard would hold them and be rebuilt on every call.
            if reason := trust.check_hooks(self.module.modules()) or check_devices(self.module, call.tensors):
                raise Fallback(reason)
            self._guard = Guard(self.module, trust)
            weights = self._guard.weights() or []
        if reason := self._guard.reason or check_circumstances(call.tensors, weights, self._guard):
            raise Fallback(reason)
        self._derived.follow(self.context.version, zip(self._guard.names, weights, strict=True))
        return self._guard, weights

    def _entry(self, call: Call, guard: Guard) -> CacheEntry:
        return cache[self.context.engine, guard.structure, call.key]

    def _forget(self) -> None:
        self.context.resets += self._guard is not None
        self._replays.clear()
        self._derived.clear()

    def _outcome(self, call: Call, entry: CacheEntry, guard: Guard, weights: list[Tensor]) -> Any:
        journal, reason = Journal(call), entry.reason
        for recording in entry.recordings:
            if call.meets(recording.assumptions):
                try:
                    return self._count(call, recording, self._replay(recording, call, call.tensors, weights, journal))
                except Diverged:
                    continue
                except Exception as fault:
                    reason = self._fault(fault, entry)
                    break
        if not reason and len(entry.recordings) >= MAX_VARIANTS:
            reason = Reason("a patch keeps changing the shapes that it returns")
        if not reason:
            return self._record(call, entry, guard, weights, journal)
        self._report_fallback(reason)
        self._lay_out(call)
        return call.run(journal.reader(), None)

    def _record(self, call: Call, entry: CacheEntry, guard: Guard, weights: list[Tensor], journal: Journal) -> Any:
        inputs = call.tensors  # The engine gets them as it will on later calls, so that it rounds the same way.
        self._lay_out(call)
        named = list(zip(guard.names, weights, strict=True))
        recorder = Recorder(call.tensors, named, is_pure, self.context.policy.trust.untrusted)
        eager = self._watch(call, recorder, journal)
        if guard.weights_if_same_state() is None:
            self._keeps_state = True  # This is permanent, because a later call may write equal values unnoticed.
            recorder.fall_back(_KEEPS_STATE)
        reason = Reason("torch's own result is not finite, so the engine's cannot be checked")
        try:
            program = recorder.program(eager)
            if is_finite(eager):
                recording = Recording(program, self._compiler(), call.assumptions())
                outcome = self._replay(recording, call, inputs, weights, journal)
                check(outcome, eager, lossy=self.context.engine.lossy)
                entry.recordings.append(recording)
                return self._count_build(call, recording, outcome)
        except Exception as fault:
            reason = self._fault(fault, entry)
        self._report_fallback(reason)
        return eager

    def _watch(self, call: Call, recorder: Recorder, journal: Journal) -> Any:
        on_break = journal.reader()

        def graph_break(site: Any, given: Any) -> Any:
            return recorder.graph_break(site, given, partial(on_break, site, given))

        return recorder.watch(lambda: call.run(graph_break, recorder))

    def _compiler(self) -> Any:
        return self.context.engine.compile

    def _lay_out(self, call: Call) -> None:
        # A copy of one of the VAE's largest tensors would set the peak of the whole workflow's memory.
        if self.context.policy.channels_last and sum(tensor.nbytes for tensor in call.tensors) < _TOO_LARGE_TO_COPY:
            call.use_stock_layout()

    def _replay(
        self, recording: Recording, call: Call, inputs: list[Tensor], weights: list[Tensor], journal: Journal
    ) -> Any:
        replays = self._replays[call.key]
        if recording not in replays:
            replays[recording] = Replay(recording, self._derived)
        recorded_layout = not self.context.policy.channels_last
        outcome = replays[recording](inputs, weights, journal.reader(), recorded_layout=recorded_layout)
        if self.context.on_replay:
            self.context.on_replay(self, replays[recording], inputs, outcome)
        return outcome

    def _count_build(self, call: Call, recording: Recording, outcome: Any) -> Any:
        self.report.recordings += 1
        self.context.policy.on_build(self.report)
        return self._count(call, recording, outcome)

    def _count(self, call: Call, recording: Recording, outcome: Any) -> Any:
        call.describe(outcome, self.report)
        self.report.replays += 1
        self.report.replayed.add(self.name)
        self.report.notes.update(self.context.engine.take_notes())
        return outcome

    def _report_fallback(self, reason: Reason) -> None:
        self.report.fall_back(reason, self.name)

    def _fault(self, fault: Exception, entry: CacheEntry) -> Reason:
        """The reason for falling back. Only a shortage of memory is tried again on the next call."""
        if isinstance(fault, torch.cuda.OutOfMemoryError):
            self._forget()
            self.context.engine.limit_memory(0)
            return Reason("the engine ran out of memory")
        if isinstance(fault, Fallback):
            entry.reason = fault.reason
        else:
            log.debug("The engine failed in %s", self.name, exc_info=fault)
            entry.reason = Reason(f"the engine failed with {type(fault).__name__}: {first_line(fault)}")
            entry.recordings.clear()
        return entry.reason
