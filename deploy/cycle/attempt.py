"""The state of one block call. The block's code may be restarted several times, so it must have no side effects."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...graph.addresses import storage_address
from ...graph.fallback import Fallback, Reason
from ...graph.recorder import Recorder
from ..breaks.intercept import Interceptor, PartsUnder
from ..breaks.journal import Journal
from ..call import EDITS_ITS_ARGUMENTS, Call, OnBreak
from ..context import Context
from .binding import Binding

_TOO_LARGE_TO_COPY = 256 << 20
"""Calls with this many bytes of inputs skip the layout copy and the second size's check, which would set peak VRAM."""

OutcomeAndWrites = tuple[Any, dict[int, Tensor]]
"""The outcome from `Call.run`, and the new value of each input that the block mutates, by position."""


class Attempt:
    """One call of a block across all its restarts: the inputs, the bound weights and the graph breaks' journal."""

    def __init__(self, call: Call, binding: Binding, context: Context, parts_under: PartsUnder) -> None:
        self.call, self.weights = call, binding.bind(call.tensors)
        self._interceptor = Interceptor(call, binding.layers, context, parts_under)
        self.journal = Journal(call, self._interceptor, binding.guard, context)
        self._may_restart = context.policy.may_restart
        self.inputs: list[Any] = [*call.tensors, *call.sizes]
        """The inputs in the caller's layout. The engine always gets these, so that it rounds alike on every call."""
        self.fault: Reason | None = None
        """The engine's failure, if a replay that could not restart had to run a subgraph eagerly."""
        self.is_small = sum(tensor.nbytes for tensor in call.tensors) < _TOO_LARGE_TO_COPY

    def run(self, written: Collection[int], on_break: OnBreak, recorder: Recorder | None) -> OutcomeAndWrites:
        """Runs the block eagerly, on clones of the inputs at the positions `written`."""
        call, copies = self.call, {position: self.call.tensors[position].clone() for position in written}
        tensors = [copies.get(position, tensor) for position, tensor in enumerate(call.tensors)]
        arguments = call.on_copies(tensors, (recorder and recorder.sizes) or call.sizes)
        with (
            arguments if self._may_restart else nullcontext(),
            self._interceptor.installed(on_break, recorder) as on_break,
        ):
            before, result = recorder and call.fingerprint(), call.run(on_break, recorder)
            if recorder and call.fingerprint() != before:
                recorder.fall_back(EDITS_ITS_ARGUMENTS)
        return result, copies

    def resume(self) -> Any:
        """Finishes the call eagerly after a fallback at or after a graph break, and returns the block's result."""
        with self._interceptor.installed(self.journal.reader(is_last=True), None) as on_break:
            return self.call.resume(on_break)

    def require_separate(self, written: Collection[int]) -> None:
        """Raises `Fallback` if a mutated input aliases another input, which would miss the write to its clone."""
        addresses = [storage_address(tensor) for tensor in self.inputs[: len(self.call.tensors)]]
        if any(addresses.count(addresses[position]) > 1 for position in written):
            raise Fallback("the block writes in place to an argument that shares memory with another")

    def finish(self, outcome: OutcomeAndWrites) -> Any:
        result = self.call.finish(outcome[0])
        if not outcome[1]:
            return result
        targets = {id(value): self.inputs[position].copy_(value) for position, value in outcome[1].items()}
        return tree_map_only(Tensor, lambda value: targets.get(id(value), value), result)
