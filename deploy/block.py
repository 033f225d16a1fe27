"""The deployable module, which runs one block. Each call goes through these steps:

1. Guard: the block's attributes, classes and weight addresses must be what its replays were made for.
2. Replay a recording that fits the call, if there is one.
3. Otherwise record one eager call.
4. Check the engine's result against eager, for a new recording and at the second size that it meets.
5. Fall back to the block's own code if any step gives a reason to, and report that reason. Steps 3 and 4 stop short of
   untrusted code. It runs here, and the layers inside the block go through these steps on their own.
"""

import logging
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..engines.base import Runner
from ..engines.derived import DerivedWeights
from ..graph.addresses import Samples
from ..graph.bindings import Bindings
from ..graph.fallback import Fallback, Reason, Untrusted, first_line, is_out_of_memory
from ..graph.program import Break, Piece
from ..graph.recorder import Recorder
from ..graph.sizes import Diverged
from ..register_comfy.pure_ops import is_pure
from . import cache
from .cache import CacheEntry
from .call import Call
from .context import Context
from .guards.check import check, check_on_noise, is_finite
from .guards.guard import Guard, check_circumstances
from .guards.tripwire import Tripped, without_untrusted_code
from .guards.weights import Weights
from .journal import EDITS_THE_BLOCK, Journal, PatchFailed
from .layers import Layers
from .layout import stock_arguments
from .live import LiveLayers
from .onediff import DeployableModule
from .recording import Recording, Replay
from .report import Report

log = logging.getLogger("onediff_comfy")

_TOO_LARGE_TO_COPY = 256 << 20
"""A second copy of one of the VAE's largest tensors would set the peak of the whole workflow's memory."""
_KEEPS_STATE = Reason("the block changes its own state when it is called")
_NOT_FINITE = Reason("torch's own result is not finite, so the engine's cannot be checked")
_OUT_OF_MEMORY = Reason("the engine ran out of memory")


class Attempt:
    """What the steps of one call share."""

    def __init__(self, call: Call, weights: list[Any], guard: Any, context: Context) -> None:
        self.call, self.weights, self.journal = call, weights, Journal(call, guard, context.copies)
        self.inputs = [*call.tensors, *call.sizes]
        """The engine always gets these as they were passed, so that it rounds the same way on every call."""
        self.is_small = sum(tensor.nbytes for tensor in call.tensors) < _TOO_LARGE_TO_COPY


class DeployableBlock(DeployableModule):
    def __init__(self, module: nn.Module, context: Context, name: str = "module", *, inner: bool = False) -> None:
        """An `inner` block is called by untrusted code, which gets stock's layout."""
        super().__init__()
        self.module, self.context, self.name = module, context, name
        self._channels_last = context.policy.channels_last and not inner
        self._is_inner, self._layers = inner, inner_blocks(context)
        self._guard: Guard | None = None
        self._weights: Weights | None = None
        self._live = LiveLayers({}, context)
        self._keeps_state = False
        self._derived = DerivedWeights()
        self._replays: weakref.WeakKeyDictionary[Recording, Replay] = weakref.WeakKeyDictionary()

    @property
    def report(self) -> Report:
        return self.context.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.run(self.context.policy.call(self.module, args, kwargs))
        except Fallback as fallback:
            self._report_fallback(reason := fallback.reason)
        if self._channels_last:
            args, kwargs = stock_arguments(args, kwargs)
        if not isinstance(reason, Untrusted):
            with self.context.copies.in_doubt():
                return self.module(*args, **kwargs)
        with self._layers.replaying_under(self.module, self.name + "."):
            return self.module(*args, **kwargs)

    def run(self, call: Call) -> Any:
        """Raises `Fallback` only if no untrusted code has run."""
        self.context.policy.poll()
        attempt = Attempt(call, self._guarded(call), self._guard, self.context)
        try:
            try:
                return call.finish(self._outcome(attempt))
            except Fallback as fallback:
                if not attempt.journal.answered:
                    raise
                self._report_fallback(fallback.reason)
            self._lay_out(attempt)
            with self.context.copies.in_doubt():
                return call.resume(attempt.journal.reader(), attempt.journal.answered)
        except PatchFailed as failure:
            raise failure.error from failure.error.__cause__

    def is_unchanged(self) -> bool:
        """Whether the block still computes the function that its replays do, on weights that have not moved."""
        current = self._guard and self._guard.holds() and self.weights() is not None
        return bool(current) and all(replay.bindings.hold() for replay in self._replays.values())

    def weights(self) -> list[Tensor] | None:
        """None if they have moved. After a load, it also rewrites what is derived from them."""
        if self._weights is None or (tensors := self._weights.now(self.context.version)) is None:
            return None
        if self._derived.version != (load := self.load):
            self._derived.follow(load, zip(self._weights.names, tensors, strict=True))
            self.context.copies.add(self, self.context.version)
        return tensors

    @property
    def load(self) -> Hashable:
        """It changes when `weights` finds that the host has loaded them anew. None if the host gives no version."""
        return self.context.version and self._weights and (self.context.version, self._weights.loads)

    def weights_in_use(self) -> list[Tensor]:
        """Those that the block's own code reads."""
        return [tensor for _, tensor in self._weights.in_use()] if self._weights else []

    def copies(self) -> tuple[Samples, dict[int, tuple[Tensor, Tensor]]]:
        return self._derived.samples, self._weights.copied if self._weights else {}

    def rewrite_copies(self) -> None:
        if self._weights and (tensors := self.weights()) is not None:
            self._derived.rewrite(zip(self._weights.names, tensors, strict=True))
        else:
            self._forget()

    def placed_weights(self) -> list[Tensor]:
        """The same tensors for a full graph, which has checked them. This is safe inside a capture."""
        assert self._weights
        return self._weights.placed()

    def _guarded(self, call: Call) -> list[Any]:
        """The weights, and after them the live layers."""
        context = self.context
        if self._keeps_state:
            raise Fallback(_KEEPS_STATE)
        if not call.tensors:
            raise Fallback("its inputs are not plain tensors")
        if self._guard and not self._guard.holds():
            self._forget()
            self._guard = self._weights = None
        if (tensors := self.weights()) is None:
            self._forget()
            device = call.tensors[0].device
            self._live = LiveLayers(dict(self.module.named_modules(remove_duplicate=False)), context, device)
            self._derived.hold_layers = self._live.held
            self._weights, modules = None, self._live.others
            # Hooks often keep tensors on the block, so a guard would hold them and be rebuilt on every call.
            if not self._guard and (reason := context.policy.trust.check_hooks(modules.values())):
                raise Fallback(reason)
            self._weights = Weights(modules, context.source, context.version, device, context.policy.weight_dicts)
            self._guard = self._guard or Guard(modules, self._live.by_path, context.policy)
            tensors = self.weights() or []
        assert self._guard and self._weights
        if (
            reason := self._guard.reason
            or self._live.check()
            or check_circumstances(call.tensors, tensors, self._weights)
        ):
            raise Fallback(reason)
        return [*tensors, *self._live.by_path.values()]

    def _forget(self) -> None:
        self.context.resets += bool(self._replays)
        self._replays.clear()
        self._derived.clear()

    def _entries(self, call: Call) -> Iterator[tuple[CacheEntry, bool]]:
        """The entry for any size, and for a block that branches on its sizes too often, the one for this size."""
        assert self._guard and self._weights
        key = (self.context.engine, self._guard.structure, self._weights.structure, call.key)
        if self.context.engine.any_size and self.context.policy.any_size:
            yield cache.entries[key], True
        yield cache.entries[key, call.shapes], False

    def _outcome(self, attempt: Attempt) -> Any:
        without_symbols = None
        for entry, any_size in self._entries(attempt.call):
            try:
                outcome = self._outcome_from(attempt, entry, any_size)
            except Tripped as trip:
                entry.fail(trip.reason, trip.bindings, self.context.version)
                raise Fallback(trip.reason) from None
            except Diverged:
                continue
            except Exception as error:
                is_a_stop = isinstance(error, (Fallback, self.context.policy.cancellations))
                if not any_size or is_a_stop or is_out_of_memory(error):
                    raise
                without_symbols = entry
                continue
            if without_symbols:  # The inputs were sound, so the error came from the symbolic sizes.
                without_symbols.is_closed = True
            return outcome
        raise Fallback("a patch keeps changing the shapes that it returns")

    def _outcome_from(self, attempt: Attempt, entry: CacheEntry, any_size: bool) -> Any:
        """Raises `Diverged` if no recording fits and the entry takes no more."""
        for recording in entry.recordings:
            if attempt.call.meets(recording.assumptions) and recording.bindings.hold():
                try:
                    return self._replay_or_fall_back(attempt, entry, recording)
                except Diverged:
                    continue
                except Tripped:
                    entry.recordings.remove(recording)
                    raise
        if reason := entry.reason(self.context.version):
            raise Fallback(reason)
        if not entry.make_room():
            raise Diverged
        return self._record(attempt, entry, any_size)

    def _replay_or_fall_back(self, attempt: Attempt, entry: CacheEntry, recording: Recording) -> Any:
        checking, eager = attempt.is_small and recording.is_due_for_a_check(attempt.call.shapes), None
        if checking:
            recording.tried.add(attempt.call.shapes)
            with self.context.engine.eager_mode():
                eager = self._eager(attempt)
        try:
            if attempt.journal.block_was_edited:
                raise Fallback(EDITS_THE_BLOCK)
            if checking and is_finite(eager):
                return self._count(attempt.call, self._checked(attempt, recording, eager))
            return self._count(attempt.call, self._replay(attempt, recording))
        except Diverged:
            raise
        except Exception as fault:
            reason = self._reason_for(fault)
        # If the inputs are at fault, this raises stock's own error, and the recording stays in use.
        eager = eager if checking else self._eager(attempt)
        if reason is not _OUT_OF_MEMORY:
            entry.recordings.remove(recording)
        return self._fail(entry, reason, recording.bindings, eager)

    def _record(self, attempt: Attempt, entry: CacheEntry, any_size: bool) -> Any:
        call, context = attempt.call, self.context
        assert self._guard and self._weights
        self._lay_out(attempt)
        sizes = call.sizes if any_size else None
        weights = [*self._weights.in_use(), *self._live.by_path.items()]
        recorder = Recorder(call.tensors, weights, is_pure, context.policy.trust.owner_of_code, sizes)
        eager = self._watch(attempt, recorder)
        if attempt.journal.block_was_edited:
            recorder.fall_back(EDITS_THE_BLOCK)
        elif not self._guard.holds() or self.weights() is None:
            self._keeps_state = True  # This is permanent, because a later call may write equal values unnoticed.
            recorder.fall_back(_KEEPS_STATE)
        if not call.has_same_arguments():
            recorder.fall_back(Reason("the block edits a list or a dict that it is passed"))
        try:
            recording = Recording(recorder.program(), self._compiler(), call.assumptions(), recorder.bindings)
            outcome = self._first_outcome(attempt, recording, eager)
        except Exception as fault:
            return self._fail(entry, self._reason_for(fault), recorder.bindings, eager)
        entry.recordings.append(recording)
        return outcome

    def _watch(self, attempt: Attempt, recorder: Recorder) -> Any:
        call, graph_break = attempt.call, partial(recorder.graph_break, run=attempt.journal.reader())
        call.use_sizes(recorder.sizes)
        try:
            with self.context.engine.eager_mode(), self._live.recorded_by(recorder):
                return self._with_stand_ins(lambda: recorder.watch(lambda: call.run(graph_break, recorder)))
        finally:
            call.use_sizes(call.sizes)

    def _with_stand_ins(self, function: Callable[[], Any]) -> Any:
        return without_untrusted_code(self.context.policy.trust, function)

    def _compiler(self) -> Any:
        return self.context.engine.compile

    def _first_outcome(self, attempt: Attempt, recording: Recording, eager: Any) -> Any:
        if not is_finite(eager):
            raise Fallback(_NOT_FINITE)
        outcome = self._checked(attempt, recording, eager, on_noise=True)
        self.report.recordings += 1
        self.context.policy.on_build(self.report)
        return self._count(attempt.call, outcome)

    def _checked(self, attempt: Attempt, recording: Recording, eager: Any, *, on_noise: bool = False) -> Any:
        outcome = self._replay(attempt, recording, on_noise=on_noise)
        check(outcome, eager, lossy=self.context.engine.lossy)
        recording.checks += 1
        recording.tried.add(attempt.call.shapes)
        return outcome

    def _bound(self, recording: Recording) -> Replay:
        if recording not in self._replays:
            has_breaks = any(isinstance(step, Break) for step in recording.program.steps)
            derived = self._derived
            # A check of the copies after each bit of untrusted code would cost more than they save.
            if (has_breaks or self._is_inner) and not self.context.engine.lossy:
                derived = DerivedWeights()
                derived.hold_layers = self._live.held
            replay = self._replays[recording] = Replay(recording, derived)
            if self._guard and self._weights and has_breaks:
                replay.watches = self._guard.attributes.watches(
                    replay.program, [*self._weights.names, *self._live.by_path]
                )
        return self._replays[recording]

    def _replay(self, attempt: Attempt, recording: Recording, *, on_noise: bool = False) -> Any:
        replay, weights, copies = self._bound(recording), self._weights, self.context.copies
        on_break, layout = attempt.journal.reader(replay.watches), not self._channels_last
        assert weights

        def run_piece(piece: Piece, runner: Runner, activations: list[Any], own: list[Tensor]) -> list[Tensor]:
            if replay.derived.has_copies:
                copies.finish_check(self.context.version)
            elif not copies.are_checked:
                weights.refresh(piece.weights)
            made = runner(activations, own)
            if on_noise:
                check_on_noise(piece, runner, activations, own, lossy=self.context.engine.lossy)
            return made

        try:
            outcome = replay(attempt.inputs, attempt.weights, on_break, recorded_layout=layout, run_piece=run_piece)
        finally:
            attempt.journal.check_last_patch()
        if self.context.on_replay:
            self.context.on_replay(self, replay, attempt.inputs, outcome)
        return outcome

    def _eager(self, attempt: Attempt) -> Any:
        self._lay_out(attempt)
        return self._with_stand_ins(partial(attempt.call.run, attempt.journal.reader(), None))

    def _lay_out(self, attempt: Attempt) -> None:
        if self._channels_last and attempt.is_small:
            attempt.call.use_stock_layout()

    def _count(self, call: Call, outcome: Any) -> Any:
        call.describe(outcome, self.report)
        self.report.replays += 1
        self.report.replayed.add(self.name)
        self.report.notes.update(self.context.engine.take_notes())
        return outcome

    def _reason_for(self, fault: Exception) -> Reason:
        if isinstance(fault, self.context.policy.cancellations):
            raise fault
        if isinstance(fault, Fallback):
            return fault.reason
        if is_out_of_memory(fault):
            self._forget()
            self.context.engine.limit_memory(0)
            return _OUT_OF_MEMORY
        log.debug("The engine failed in %s", self.name, exc_info=fault)
        return Reason(f"the engine failed with {type(fault).__name__}: {first_line(fault)}")

    def _fail(self, entry: CacheEntry, reason: Reason, bindings: Bindings, eager: Any) -> Any:
        if reason not in (_OUT_OF_MEMORY, _NOT_FINITE):  # The next call tries again after these.
            entry.fail(reason, bindings, self.context.version)
        self._report_fallback(reason)
        return eager

    def _report_fallback(self, reason: Reason) -> None:
        self.report.fall_back(reason, self.name)


def inner_blocks(context: Context) -> Layers:
    return Layers(context, partial(DeployableBlock, inner=True))
