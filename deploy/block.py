"""The deployable module: one block's whole cycle of guard, record, check, replay and fall back.

It does not own the model around the block, nor how an engine runs a graph.
"""

import logging
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.base import Unsupported, first_line
from ..engines.derived import DerivedWeights
from ..graph.recorder import Recorder
from ..graph.tree import Unrecordable
from ..register_comfy.pure_ops import is_pure
from .call import Call
from .context import Context
from .guards.check import check, is_finite
from .guards.guard import Guard, ambient_objection, hooked, offloaded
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
_KEEPS_STATE = "the block changes its own state when it is called"


@dataclass
class Known:
    """What has been learnt about one structure under one key."""

    recordings: list[Recording] = field(default_factory=list)
    refusal: str | None = None


known: LRU[Known] = LRU(MAX_KEYS, Known)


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
        policy = self.context.policy
        policy.poll()
        try:
            call = policy.call(self.module, args, kwargs)
            guard, weights = self._guarded(call)
            entry = known[self.context.engine, guard.structure, call.key]
            if entry.refusal and not entry.recordings:
                raise Unrecordable(entry.refusal)
        except Unrecordable as objection:
            reason = str(objection)
        else:
            try:
                return call.finish(self._outcome(call, entry, guard, weights))
            except PatchFailed as failure:
                raise failure.error from failure.error.__cause__
        self.report.fall_back(reason, self.name)
        if policy.channels_last:
            args, kwargs = stock_arguments(args, kwargs)
        return self.module(*args, **kwargs)

    def is_unchanged(self) -> bool:
        """Whether the block is still the pure function that it was on its last call, short of new weight values."""
        return self._weights_if_unchanged() is not None

    def catch_up(self) -> bool:
        """Brings what is derived from the weights up to date. False if the block has changed in another way."""
        if self._guard is None or (weights := self._weights_if_unchanged()) is None:
            return False
        self._derived.follow(self.context.version, zip(self._guard.names, weights, strict=True))
        return True

    def weights(self) -> list[Tensor]:
        weights = self._guard.weights_in_place() if self._guard else None
        if weights is None:
            raise LookupError(f"the weights of {self.name} have moved")
        return weights

    def _weights_if_unchanged(self) -> list[Tensor] | None:
        return self._guard.weights(self.context.version) if self._guard and not self._guard.objection else None

    def _guarded(self, call: Call) -> tuple[Guard, list[Tensor]]:
        if self._keeps_state:
            raise Unrecordable(_KEEPS_STATE)
        weights = self._guard.weights(self.context.version) if self._guard else None
        if self._guard is None or weights is None:
            self._forget()
            self._guard = None
            # Hooks often keep tensors on the block, so a guard would hold them and be rebuilt on every call.
            if objection := hooked(self.module.modules()) or offloaded(self.module, call.tensors):
                raise Unrecordable(objection)
            self._guard = Guard(self.module, self.context.policy.stranger)
            weights = self._guard.weights() or []
        if objection := self._guard.objection or ambient_objection(call.tensors, weights, self._guard):
            raise Unrecordable(objection)
        self._derived.follow(self.context.version, zip(self._guard.names, weights, strict=True))
        return self._guard, weights

    def _forget(self) -> None:
        if self._guard:
            self.context.full_graphs.clear()
        self._replays.clear()
        self._derived.clear()

    def _outcome(self, call: Call, entry: Known, guard: Guard, weights: list[Tensor]) -> Any:
        journal = Journal(call)
        reason = entry.refusal
        for recording in entry.recordings:
            if call.meets(recording.assumptions):
                try:
                    return self._count(call, self._replay(recording, call.key, call.tensors, weights, journal))
                except Diverged:
                    continue
                except Exception as fault:
                    reason = self._fault(fault, entry)
                    break
        if not reason and len(entry.recordings) >= MAX_VARIANTS:
            reason = "a patch keeps changing the shapes that it returns"
        if reason:
            self.report.fall_back(reason, self.name)
            self._lay_out(call)
            return call.run(journal.reader(), None)
        return self._record(call, entry, guard, weights, journal)

    def _record(self, call: Call, entry: Known, guard: Guard, weights: list[Tensor], journal: Journal) -> Any:
        engine, policy = self.context.engine, self.context.policy
        inputs = call.tensors  # The engine gets them as it will on later calls, so that it rounds the same way.
        self._lay_out(call)
        recorder = Recorder(call.tensors, list(zip(guard.names, weights, strict=True)), is_pure, policy.stranger)
        on_break = journal.reader()
        eager = recorder.watch(
            lambda: call.run(
                lambda site, given: recorder.graph_break(site, given, partial(on_break, site, given)), recorder
            )
        )
        if guard.weights_if_same_state() is None:
            self._keeps_state = True  # For good: a later call may write what is already there, and so go unnoticed.
            recorder.refuse(_KEEPS_STATE)
        reason = "torch's own result is not finite, so the engine's cannot be checked"
        try:
            program = recorder.program(eager)
            if is_finite(eager):
                recording = Recording(program, engine.compile, call.assumptions())
                outcome = self._replay(recording, call.key, inputs, weights, journal)
                check(outcome, eager, lossy=engine.lossy)
                entry.recordings.append(recording)
                self.report.recordings += 1
                policy.on_build(self.report)
                return self._count(call, outcome)
        except Exception as fault:
            reason = self._fault(fault, entry)
        self.report.fall_back(reason, self.name)
        return eager

    def _lay_out(self, call: Call) -> None:
        # A copy of one of the VAE's largest tensors would set the peak of the whole workflow's memory.
        if self.context.policy.channels_last and sum(tensor.nbytes for tensor in call.tensors) < _TOO_LARGE_TO_COPY:
            call.use_stock_layout()

    def _replay(
        self, recording: Recording, key: Hashable, inputs: list[Tensor], weights: list[Tensor], journal: Journal
    ) -> Any:
        replays = self._replays[key]
        if recording not in replays:
            replays[recording] = Replay(recording, self._derived)
        recorded_layout = not self.context.policy.channels_last
        outcome = replays[recording](inputs, weights, journal.reader(), recorded_layout=recorded_layout)
        if self.context.on_replay:
            self.context.on_replay(self, replays[recording], inputs, outcome)
        return outcome

    def _count(self, call: Call, outcome: Any) -> Any:
        call.describe(outcome, self.report)
        self.report.replays += 1
        self.report.replayed.add(self.name)
        self.report.notes.update(self.context.engine.take_notes())
        return outcome

    def _fault(self, fault: Exception, entry: Known) -> str:
        """The reason for falling back. Only a shortage of memory is worth another try on the next call."""
        if isinstance(fault, torch.cuda.OutOfMemoryError):
            self._forget()
            self.context.engine.limit_memory(0)
            return "the engine ran out of memory"
        if isinstance(fault, (Unrecordable, Unsupported)):
            entry.refusal = str(fault)
        else:
            log.debug("The engine failed in %s", self.name, exc_info=fault)
            entry.refusal = f"the engine failed with {type(fault).__name__}: {first_line(fault)}"
            entry.recordings.clear()
        return entry.refusal
