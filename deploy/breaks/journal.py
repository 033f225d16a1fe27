"""Makes sure that opaque code runs once per real call, however often its block is tried.

A later attempt is given the results that the patches returned. A patch may also edit its arguments in place, or the
block itself, so each attempt starts from the first values, and the edits are made again where they were.
Stock would have freed those results as it went, so a block that has no room for them all is left to its own code.

A replay that repeats an earlier one has no reason to start again once its last patch has returned. From there on, the
results of plain layers are freed as in stock. Only if such a layer then changes the type or shape of its result, or
edits the block, are those layers called a second time.
"""

from collections.abc import Hashable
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
from .answers import Answer, Answers, editable
from .intercept import Interceptor

EDITS_THE_BLOCK = Untrusted("a patch changes the block while it runs", summary=A_PATCH)
_NO_ROOM = Reason(
    "VRAM is too short to keep the results of the Python code in the block", "free some VRAM", summary=VRAM_IS_SHORT
)
_ONE_BUFFER = Reason("a patch returns its results in the same memory again and again", summary=A_PATCH)
_CHANGES_THE_PATCHES = Untrusted("a patch adds or removes patches while its block runs", summary=A_PATCH)
_ALWAYS_KEPT = 128 << 20
"""Bytes that fit in ComfyUI's reserve."""


class Journal:
    def __init__(self, call: Call, interceptor: Interceptor, guard: Guard, context: Context) -> None:
        self._call, self._interceptor, self._guard, self._context = call, interceptor, guard, context
        self._answers = Answers()
        self._weights = WeightTables([])
        self._due: Watch | None = None
        self.block_was_edited = False
        self.has_gaps = False
        """Whether results were freed, so that another attempt would have to call their layers again."""

    @property
    def has_answers(self) -> bool:
        return bool(self._answers.entries)

    def course(self) -> Hashable:
        """The shapes that decide which way a replay goes: those of the inputs and of the patches' results."""
        patches = [answer.result for answer in self._answers.entries if answer and not answer.is_from_a_layer]
        return self._call.shapes, *[tensor.shape for tensor in tensors_in(patches)]

    def reader(self, replay: Replay | None = None, *, is_last: bool = False) -> OnBreak:
        """Answers one attempt's graph breaks: from the journal as far as it goes, and then by calling the patches.

        A `replay` must call `check_last_patch` at its end.
        Nothing is kept for another attempt if this one `is_last`.
        """
        earlier, redo = self._answers.rewind(self._call.tensors), None
        if earlier and not self._is_unchanged(self._guard):
            redo = self._guard.attributes.undo(self._weights)
        if is_last:
            self._answers = Answers()

        def on_break(site: Hashable, arguments: Any) -> Any:
            if not earlier:
                self.check_last_patch()
                return self._invoke(site, arguments) if is_last else self._invoke_and_keep(site, arguments, replay)
            if answer := earlier.pop(0):
                result = answer.play(editable(arguments) if is_last else self._expose(site, arguments))
            else:
                result = self._invoke(site, arguments)
            if redo and not earlier:  # An edit that mattered before this break would have ended the replay there.
                redo()
            if not earlier:
                self._call.on_last_answer()
            return result

        return on_break

    def check_last_patch(self) -> None:
        """Raises `Fallback` if it changed what its watch covers. By now the GPU is busy with the piece after it."""
        watch, self._due = self._due, None
        if watch and not self._is_unchanged(watch):
            self.block_was_edited = True
            raise Fallback(EDITS_THE_BLOCK)

    def _invoke_and_keep(self, site: Any, arguments: Any, replay: Replay | None) -> Any:
        answers = self._answers
        if not answers.entries:
            self._weights = self._guard.attributes.weights()
        given, is_layer = self._expose(site, arguments), self._interceptor.only_reads(site)
        if is_layer and replay and not self.has_gaps and self._is_sure_to_finish(replay):
            answers.free_those_of_layers()
            self.has_gaps = True
        result = self._invoke(site, arguments)
        answers.entries.append(None if replay and is_layer and self.has_gaps else Answer(result, given, is_layer))
        if replay:
            self._due = replay.watches[len(answers.entries) - 1]
        elif not self._is_unchanged(self._guard):
            self.block_was_edited = True
        # The block's own code may write to a layer's result. A replay never does.
        if replay is None and not answers.set_aside_the_last():
            raise Stopped(_ONE_BUFFER, Bindings())
        if not (is_layer or self._call.patches_are_unchanged()):
            raise Stopped(_CHANGES_THE_PATCHES, Bindings())
        if (held := answers.nbytes) > _ALWAYS_KEPT and held > self._context.engine.spare_memory():
            raise Stopped(_NO_ROOM, Bindings())
        return result

    def _is_sure_to_finish(self, replay: Replay) -> bool:
        ahead = [step.site for step in replay.program.steps if isinstance(step, Break)][len(self._answers.entries) :]
        return all(map(self._interceptor.only_reads, ahead)) and self.course() in replay.courses

    def _expose(self, site: Hashable, arguments: Any) -> list[Tensor]:
        """The tensors that this graph break may write to. What another attempt needs of them is copied first."""
        given = [] if self._interceptor.only_reads(site) else editable(arguments)
        self._answers.protect(given, self._call.tensors)
        return given

    def _invoke(self, site: Any, arguments: Any) -> Any:
        try:
            with allowing(), self._context.copies.in_doubt():
                return self._interceptor.invoke(site, arguments)
        except Exception as error:
            raise PatchFailed(error) from None

    def _is_unchanged(self, watch: Watch | Guard) -> bool:
        return watch.holds() and self._weights.holds()
