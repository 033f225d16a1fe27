"""Ensures that the Python at each graph break runs once per real call, however often its block restarts.

A later attempt is given the saved results of the patches. A patch may also mutate its arguments or the block, so each
attempt starts from the original values, and the mutations are repeated at the same points. Stock would have freed those
results as it went, so a block without the VRAM to hold them all falls back to eager.

A replay with the same shapes as an earlier one has no reason to restart once its last patch has returned. From there
on, the results of unhooked layers are freed as in stock. Those layers are called a second time only if one of them then
changes the dtype or shape of its result, or mutates the block.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ...graph.bindings import Bindings
from ...graph.fallback import A_PATCH, VRAM_IS_SHORT, Fallback, Reason, Untrusted
from ...graph.program import Break
from ...graph.stops import PatchFailed, Stopped
from ...graph.tree import tensors_in
from ..call import Call, OnBreak
from ..context import Context
from ..cycle.recording import Replay
from ..guards.edits import WeightTables
from ..guards.guard import Guard
from ..guards.tripwire import allowing
from ..guards.watch import Watch
from .intercept import Interceptor
from .results import BreakResult, BreakResults, editable

EDITS_THE_BLOCK = Untrusted("a patch changes the block while it runs", summary=A_PATCH)
_NO_ROOM = Reason(
    "VRAM is too short to keep the results of the Python code in the block", "free some VRAM", summary=VRAM_IS_SHORT
)
_ONE_BUFFER = Reason("a patch returns its results in the same memory again and again", summary=A_PATCH)
_CHANGES_THE_PATCHES = Untrusted("a patch adds or removes patches while its block runs", summary=A_PATCH)
_ALWAYS_KEPT = 128 << 20
"""The bytes of saved results that need no budget, because they fit in ComfyUI's reserve."""


class Journal:
    """Saves the graph breaks' results during one block call, and plays them back to each later attempt."""

    def __init__(self, call: Call, interceptor: Interceptor, guard: Guard, context: Context) -> None:
        self._call, self._interceptor, self._guard, self._context = call, interceptor, guard, context
        self._results = BreakResults()
        self._weights = WeightTables([])
        self._pending_watch: Watch | None = None
        self._redo: Callable[[], None] | None = None
        """Reapplies the patches' edits of the block. It outlives an attempt that ends before its playback does."""
        self.block_was_edited = False
        self.has_freed_results = False
        """Whether results were freed, so that another attempt would have to call their layers again."""

    @property
    def has_results(self) -> bool:
        return bool(self._results.entries)

    def shape_trace(self) -> Hashable:
        """Returns the shapes that decide a replay's control flow: those of the inputs and of the patches' results."""
        patches = [saved.result for saved in self._results.entries if saved and not saved.is_from_a_layer]
        return self._call.shapes, *[tensor.shape for tensor in tensors_in(patches)]

    def reader(self, replay: Replay | None = None, *, is_last: bool = False) -> OnBreak:
        """Rewinds the call and returns a new attempt's `on_break`, which plays back saved results, then calls patches.

        The caller of a `replay` must call `check_last_patch` at its end. With `is_last`, no results are saved.
        """
        earlier = self._results.rewind(self._call.tensors)
        if earlier and not self._redo and not self._is_unchanged(self._guard):
            self._redo = self._guard.attributes.undo(self._weights)
        if is_last:
            self._results = BreakResults()

        def on_break(site: Hashable, arguments: Any) -> Any:
            if not earlier:
                self.check_last_patch()
                return self._invoke(site, arguments) if is_last else self._invoke_and_keep(site, arguments, replay)
            if saved := earlier.pop(0):
                result = saved.play(editable(arguments) if is_last else self._expose(site, arguments))
            else:
                result = self._invoke(site, arguments)
            # The edits return after the last saved break. One that mattered earlier would have ended the replay there.
            if self._redo and not earlier:
                self._redo()
                self._redo = None
            if not earlier:
                self._call.on_playback_end()
            return result

        return on_break

    def check_last_patch(self) -> None:
        """Raises `Fallback` if the last patch changed the modules that the next subgraph reads.

        The check is deferred until that subgraph is launched, so that it overlaps with the GPU's work.
        """
        watch, self._pending_watch = self._pending_watch, None
        if watch and not self._is_unchanged(watch):
            self.block_was_edited = True
            raise Fallback(EDITS_THE_BLOCK)

    def _invoke_and_keep(self, site: Any, arguments: Any, replay: Replay | None) -> Any:
        results = self._results
        if not results.entries:
            self._weights = self._guard.attributes.weights()
        given, is_layer = self._expose(site, arguments), self._interceptor.only_reads(site)
        if is_layer and replay and not self.has_freed_results and self._is_sure_to_finish(replay):
            results.free_layer_results()
            self.has_freed_results = True
        result = self._invoke(site, arguments)
        results.entries.append(
            None if replay and is_layer and self.has_freed_results else BreakResult(result, given, is_layer)
        )
        if replay:
            self._pending_watch = replay.watches[len(results.entries) - 1]
        elif not self._is_unchanged(self._guard):
            self.block_was_edited = True
        # The block's own code may write to a layer's result. A replay never does.
        if replay is None and not results.clone_last_result():
            raise Stopped(_ONE_BUFFER, Bindings())
        if not (is_layer or self._call.patches_are_unchanged()):
            raise Stopped(_CHANGES_THE_PATCHES, Bindings())
        if (held := results.nbytes) > _ALWAYS_KEPT and held > self._context.engine.spare_memory():
            raise Stopped(_NO_ROOM, Bindings())
        return result

    def _is_sure_to_finish(self, replay: Replay) -> bool:
        ahead = [step.site for step in replay.program.steps if isinstance(step, Break)][len(self._results.entries) :]
        return all(map(self._interceptor.only_reads, ahead)) and self.shape_trace() in replay.shape_traces

    def _expose(self, site: Hashable, arguments: Any) -> list[Tensor]:
        """Returns the tensors that this graph break may write to, after cloning what another attempt needs of them."""
        given = [] if self._interceptor.only_reads(site) else editable(arguments)
        self._results.protect(given, self._call.tensors)
        return given

    def _invoke(self, site: Any, arguments: Any) -> Any:
        try:
            with allowing(), self._context.copies.untrusted_scope():
                return self._interceptor.invoke(site, arguments)
        except Exception as error:
            raise PatchFailed(error) from None

    def _is_unchanged(self, watch: Watch | Guard) -> bool:
        return watch.holds() and self._weights.holds()
