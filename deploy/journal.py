"""Makes sure that opaque code runs once per real call, however often its block is tried.

A later attempt is given the results that the patches returned. A patch may also edit one of the block's inputs in
place, or the block itself, so each attempt starts from the first values, and the edits are made again where they were.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from ..graph.fallback import Fallback, Untrusted
from ..graph.tree import tensors_in
from .call import Call, OnBreak
from .copies import Copies
from .guards.edits import WeightTables
from .guards.guard import Guard
from .guards.tripwire import allowing
from .guards.watch import Watch
from .live import LayerSite, LiveLayers

EDITS_THE_BLOCK = Untrusted("a patch changes the block while it runs")


class PatchFailed(BaseException):
    """Carries a patch's own exception past the handlers that are meant for an engine's faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Journal:
    def __init__(self, call: Call, live: LiveLayers, guard: Guard, copies: Copies) -> None:
        self._call, self._live, self._guard, self._copies = call, live, guard, copies
        self._entries: list[tuple[Any, dict[int, Tensor]]] = []
        """Each patch's result, and the values that it left in the inputs which it was given, by their positions."""
        self._first_values: dict[int, Tensor] = {}
        self._weights = WeightTables([])
        self._due: Watch | None = None
        self.block_was_edited = False

    @property
    def has_answers(self) -> bool:
        return bool(self._entries)

    def reader(self, watches: Sequence[Watch] | None = None) -> OnBreak:
        """Answers one attempt's graph breaks: from the journal as far as it goes, and then by calling the patches.

        A replay passes a watch for each break. It must call `check_last_patch` at its end.
        """
        earlier, inputs, redo = self._entries.copy(), self._call.tensors, None
        for position, first in self._first_values.items():
            inputs[position].copy_(first)
        if earlier and not self._is_unchanged(self._guard):
            redo = self._guard.attributes.undo(self._weights)

        def on_break(site: Hashable, arguments: Any) -> Any:
            if not earlier:
                self.check_last_patch()
                result = self._invoke(site, arguments)
                if watches:
                    self._due = watches[len(self._entries) - 1]
                elif not self._is_unchanged(self._guard):
                    self.block_was_edited = True
                return result
            result, edits = earlier.pop(0)
            for position, values in edits.items():
                inputs[position].copy_(values)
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

    def _invoke(self, site: Any, arguments: Any) -> Any:
        inputs = self._call.tensors
        if not self._entries:
            self._weights = self._guard.attributes.weights()
        exposed = [] if self._live.only_reads(site) else _sharing_memory(inputs, arguments)
        for position in exposed:
            if position not in self._first_values:
                self._first_values[position] = inputs[position].clone()
        try:
            with allowing(), self._copies.in_doubt():
                result = (self._live if isinstance(site, LayerSite) else self._call).invoke(site, arguments)
        except Exception as error:
            raise PatchFailed(error) from None
        self._entries.append((result, {position: inputs[position].clone() for position in exposed}))
        return result

    def _is_unchanged(self, watch: Watch | Guard) -> bool:
        return watch.holds() and self._weights.holds()


def _sharing_memory(inputs: Sequence[Tensor], arguments: Any) -> list[int]:
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(arguments)}
    return [position for position, tensor in enumerate(inputs) if tensor.untyped_storage().data_ptr() in storages]
