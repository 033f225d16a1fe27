"""Runs one block of a model through an engine. Each call goes through these steps:

1. Guard: the block's attributes, classes and weight addresses must be what its replays were made for.
2. Replay a recording that fits the call, if there is one.
3. Otherwise record one eager call.
4. Check the engine's result against eager, for a new recording and at the second size that it meets.
5. Fall back to the block's own code if any step gives a reason to, and report that reason. Steps 3 and 4 stop short of
   untrusted code. It runs here, and the layers inside the block go through these steps on their own.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...engines.base import BoundGraph
from ...graph.bindings import Bindings
from ...graph.fallback import A_PATCH, Fallback, Reason, Untrusted, is_out_of_memory
from ...graph.interpret import Interpreter
from ...graph.program import Subgraph
from ...graph.recorder import Recorder
from ...graph.sizes import Diverged
from ...graph.stops import PatchFailed, Stopped, WritesToInput
from ..breaks.intercept import BIND_AGAIN
from ..breaks.journal import EDITS_THE_BLOCK
from ..call import Call
from ..context import Context
from ..guards.check import NOT_FINITE, check, check_on_noise, is_finite
from ..guards.tripwire import allowing, without_untrusted_code
from ..layout import stock_arguments
from ..report import Report
from . import cache
from .attempt import Attempt, OutcomeAndWrites
from .binding import OUT_OF_MEMORY, Binding
from .cache import CacheEntry
from .recording import Recording
from .redirect import Redirector

NO_GAIN = Reason("nothing in the block can be fused, and a graph would save no launches")
TRANSIENT = (OUT_OF_MEMORY, NOT_FINITE, BIND_AGAIN)
"""The fallback reasons that are not cached, so that the next call tries again."""
_MAX_RECORDINGS = 128
"""The most recordings that one block structure may make in one run."""


class DeployableBlock:
    """Runs one block through the engine, and falls back to the module itself with a reported reason."""

    def __init__(
        self, module: nn.Module, context: Context, name: str = "module", *, inner: bool = False, optional: bool = False
    ) -> None:
        """An `inner` block is redirected, so untrusted code may be its caller and gets stock's memory layout.

        An `optional` block lies inside a graph break, which is already reported, so `NO_GAIN` is not reported for it.
        """
        self._is_optional = optional
        self.module, self.context, self.name = module, context, name
        self.binding = Binding(module, context, is_inner=inner)
        self._channels_last = context.policy.channels_last and not inner
        self._is_top_level = not inner
        """Whether the block replays even with no gain, as its neighbours share its layout and often a full graph."""
        self._redirector = block_redirector(context, with_parts=True)
        self._break_redirector = Redirector(
            context, partial(DeployableBlock, inner=True, optional=True), with_parts=True
        )

    @property
    def report(self) -> Report:
        return self.context.report

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(self.context.policy.call(self.module, args, kwargs))
        except Fallback as fallback:
            reason = fallback.reason
        if reason is BIND_AGAIN:
            return self.forward(*args, **kwargs)
        reason = self._report_fallback(reason)
        if self._channels_last:
            args, kwargs = stock_arguments(args, kwargs)
        tries_parts = isinstance(reason, Untrusted) or not (self._is_top_level or reason in (NO_GAIN, *TRANSIENT))
        with (
            self._redirector.replaying_under(self.module, self.name + ".")
            if tries_parts
            else self.context.copies.untrusted_scope()
        ):
            return self.module(*args, **kwargs)

    def _run(self, call: Call) -> Any:
        """Replays or records the call. Raises `Fallback` only if no untrusted code has run yet."""
        self.context.policy.poll()
        attempt = Attempt(call, self.binding, self.context, self._parts_under)
        try:
            try:
                return attempt.finish(self._dispatch(attempt))
            except Fallback as fallback:
                if not attempt.journal.has_results:
                    raise
                self._report_fallback(fallback.reason)
            if self._channels_last:
                call.use_stock_layout()
            with self.context.copies.untrusted_scope():
                return attempt.resume()
        except PatchFailed as failure:
            raise failure.error from failure.error.__cause__

    def _entries(self, call: Call) -> Iterator[tuple[CacheEntry, bool]]:
        """Yields the cache entries to try, each with whether it uses symbolic sizes.

        The shared symbolic entry comes first. The last is for this exact shape, for a block that branches on its sizes
        too often.
        """
        key = (self.context.engine, self.binding.structure, call.key)
        if self.context.engine.any_size and self.context.policy.may_restart:
            yield (shared := cache.entries[key]), True
            if not any(call.meets(recording.assumptions) for recording in shared.recordings):
                yield cache.entries[key, self.name], True  # The block may read its own index in the options.
        yield cache.entries[key, call.shapes], False

    def _dispatch(self, attempt: Attempt) -> OutcomeAndWrites:
        failed_symbolic_entry = None
        for entry, any_size in self._entries(attempt.call):
            try:
                outcome = self._dispatch_entry(attempt, entry, any_size)
            except Stopped as trip:
                if trip.reason not in TRANSIENT:
                    entry.fail(trip.reason, trip.bindings, self.context.version)
                raise Fallback(trip.reason) from None
            except Diverged:
                continue
            except Exception as error:
                is_a_stop = isinstance(error, (Fallback, self.context.policy.cancellations))
                if not any_size or is_a_stop or is_out_of_memory(error):
                    raise
                failed_symbolic_entry = entry
                continue
            if failed_symbolic_entry:  # The inputs were valid, so the error came from the symbolic sizes.
                failed_symbolic_entry.is_closed = True
            return outcome
        raise Fallback(
            "a patch keeps changing the shapes that it returns, or the block reads an option that changes",
            summary=A_PATCH,
        )

    def _dispatch_entry(self, attempt: Attempt, entry: CacheEntry, any_size: bool) -> OutcomeAndWrites:
        """Replays a recording of `entry`, or adds one. Raises `Diverged` if none fits and the entry takes no more."""
        for recording in entry.recordings:
            if attempt.call.meets(recording.assumptions) and recording.bindings.are_current():
                try:
                    with contextlib.suppress(Diverged):
                        return self._replay_or_fall_back(attempt, entry, recording)
                except Stopped:
                    entry.recordings.remove(recording)
                    raise
        if reason := entry.reason(self.context.version):
            raise Fallback(reason)
        if self.binding.structure in self.context.unprofitable:
            raise Fallback(NO_GAIN)
        if not entry.make_room():
            raise Diverged
        if self.context.version is not None:
            self.context.recorded[self.binding.structure] += 1
            if self.context.recorded[self.binding.structure] > _MAX_RECORDINGS:
                raise Fallback("the block is passed another number on nearly every call")
        return self._record(attempt, entry, any_size)

    def _replay_or_fall_back(self, attempt: Attempt, entry: CacheEntry, recording: Recording) -> OutcomeAndWrites:
        if recording.written:
            attempt.require_separate(recording.written)
        eager = None
        if attempt.is_small and recording.is_due_for_a_check(attempt.call.shapes):
            recording.begin_check(attempt.inputs, attempt.call.shapes)
            with self.context.engine.eager_mode():
                eager = self._eager(attempt, recording)
        try:
            if attempt.journal.block_was_edited:
                raise Fallback(EDITS_THE_BLOCK)
            outcome = self._replay(attempt, recording, eager if eager and is_finite(eager) else None)
            if not (reason := attempt.fault):
                return outcome
            eager = outcome  # The replay has finished its subgraphs eagerly.
        except Diverged:
            raise
        except Exception as fault:
            reason = self.binding.reason_for(fault)
        # If the inputs are at fault, this raises stock's own error, and the recording stays in use.
        eager = eager or self._eager(attempt, recording)
        if reason is not OUT_OF_MEMORY:
            entry.recordings.remove(recording)
        self._fail(entry, reason, recording.bindings)
        return eager

    def _record(self, attempt: Attempt, entry: CacheEntry, any_size: bool) -> OutcomeAndWrites:
        call, (recorder, eager) = attempt.call, self._record_eager(attempt, any_size)
        if attempt.journal.block_was_edited:
            recorder.fall_back(EDITS_THE_BLOCK)
        try:
            program, compile = recorder.program(), self.context.engine.compile
            recording = Recording(program, compile, call.assumptions(), recorder.bindings, tuple(eager[1]))
            if not self._is_profitable(recording):
                self.context.unprofitable.add(self.binding.structure)
                raise Fallback(NO_GAIN)
            if not is_finite(eager):
                raise Fallback(NOT_FINITE)
            outcome = self._replay(attempt, recording, eager)
        except Exception as fault:
            self._fail(entry, self.binding.reason_for(fault), recorder.bindings)
            return eager
        entry.recordings.append(recording)
        self.report.recordings += 1
        self.context.policy.on_build(self.report)
        return outcome

    def _is_profitable(self, recording: Recording) -> bool:
        if self._is_top_level and not self.binding.layers.by_path:
            return True
        is_repeated = self.context.policy.is_repeated
        return any(each.fuses or (each.saves_launches and is_repeated) for each in recording.executables)

    def _record_eager(
        self, attempt: Attempt, any_size: bool, written: tuple[int, ...] = ()
    ) -> tuple[Recorder, OutcomeAndWrites]:
        """Records one eager call. If the block is about to mutate an input, it restarts on a clone of that input."""
        call, policy = attempt.call, self.context.policy
        self._lay_out(attempt)
        recorder = self.binding.recorder(call.tensors, call.sizes if any_size else None, may_restart=policy.may_restart)
        attributes = self.binding.guard.attributes
        weights, on_break = attributes.weights(), partial(recorder.graph_break, run=attempt.journal.reader())

        def run() -> OutcomeAndWrites:
            outcome = attempt.run(written, on_break, recorder)
            if not attempt.journal.block_was_edited:
                with recorder.paused(), allowing():
                    self.binding.check_state(recorder)
            return outcome

        try:
            with self.context.engine.eager_mode():
                return recorder, self._trusted_only(partial(recorder.record, run))
        except WritesToInput as write:
            if write.position in written:
                raise Fallback(
                    "the block writes in place to a tensor that a patch has brought", summary=A_PATCH
                ) from None
            written = (*written, write.position)
        finally:
            if policy.may_restart and not attempt.journal.block_was_edited:
                attributes.undo_own_edits(weights)  # Even an equal value may be a symbolic size.
        attempt.require_separate(written)
        return self._record_eager(attempt, any_size, written)

    def _replay(self, attempt: Attempt, recording: Recording, eager: OutcomeAndWrites | None) -> OutcomeAndWrites:
        """Replays `recording` and checks it against `eager`, if given. The first check is repeated on noise."""
        context, replay = self.context, self.binding.replay_of(recording)

        def run_subgraph(
            subgraph: Subgraph, bound_graph: BoundGraph, activations: list[Any], weights: list[Tensor]
        ) -> list[Tensor]:
            context.copies.prepare(
                self.binding, subgraph.weights, context.version, has_copies=replay.derived.has_copies
            )
            try:
                made = bound_graph(activations, weights)
            except Exception as fault:
                if isinstance(fault, Diverged) or not attempt.journal.has_freed_results:
                    raise
                attempt.fault = self.binding.reason_for(fault)  # The block cannot restart, so run this eagerly.
                return Interpreter(subgraph.graph)([*activations, *weights])
            if eager and not recording.checks:
                check_on_noise(subgraph, bound_graph, activations, weights, lossy=context.engine.lossy)
            return made

        on_break, layout = attempt.journal.reader(replay), not self._channels_last
        try:
            with contextlib.nullcontext() if context.policy.is_repeated else context.engine.uncaptured():
                outcome = replay(
                    attempt.inputs, attempt.weights, on_break, recorded_layout=layout, run_subgraph=run_subgraph
                )
        finally:
            attempt.journal.check_last_patch()
        if attempt.fault:
            return outcome
        if recording.has_breaks and (shape_trace := attempt.journal.shape_trace()) not in replay.shape_traces:
            replay.shape_traces.append(shape_trace)
        if context.on_replay:
            context.on_replay(self.binding, recording, attempt.inputs, outcome)
        if eager:
            check(outcome, eager, attempt.inputs, lossy=context.engine.lossy)
            recording.checks += 1
            recording.tried.add(attempt.call.shapes)
        attempt.call.describe(outcome[0], self.report)
        self.report.replays += 1
        self.report.replayed.add(self.name)
        self.binding.layers.describe(self.name, self.report)
        self.report.notes.update(context.engine.take_notes())
        return outcome

    def _eager(self, attempt: Attempt, recording: Recording) -> OutcomeAndWrites:
        self._lay_out(attempt)
        run = partial(attempt.run, recording.written, attempt.journal.reader(), None)
        return self._trusted_only(run)

    def _trusted_only(self, function: Callable[[], Any]) -> Any:
        return without_untrusted_code(self.context.policy.trust, self.context.policy.critical_section(), function)

    def _lay_out(self, attempt: Attempt) -> None:
        if self._channels_last and attempt.is_small:
            attempt.call.use_stock_layout()

    def _fail(self, entry: CacheEntry, reason: Reason, bindings: Bindings) -> None:
        if reason not in TRANSIENT:
            entry.fail(reason, bindings, self.context.version)
        self._report_fallback(reason)

    def _report_fallback(self, reason: Reason) -> Reason:
        if not (self._is_optional and reason is NO_GAIN):
            self.report.fall_back(reason := self.binding.attributed(reason), self.name)
        return reason

    def _parts_under(self, module: nn.Module, path: str) -> contextlib.AbstractContextManager[None]:
        return self._break_redirector.replaying_under(module, f"{self.name}.{path}.")


def block_redirector(context: Context, *, with_parts: bool) -> Redirector:
    return Redirector(context, partial(DeployableBlock, inner=True), with_parts=with_parts)
