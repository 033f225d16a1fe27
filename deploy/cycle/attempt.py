"""What the steps of one call of a block share. The block's code may run several times, and must leave no trace."""

from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from ...graph.addresses import storage_address
from ...graph.fallback import Fallback, Reason
from ...graph.recorder import Recorder
from ..breaks.intercept import Interceptor, PartsUnder
from ..breaks.journal import Journal
from ..call import EDITS_ITS_ARGUMENTS, Call, OnBreak
from ..context import Context
from .binding import Binding

_TOO_LARGE_TO_COPY = 256 << 20
"""A second copy of one of the VAE's largest tensors would set the peak of the whole workflow's memory."""

Outcome = tuple[Any, dict[int, Tensor]]
"""What `Call.run` gives, and by position the values that the block leaves in the inputs which it writes to."""


class Attempt:
    def __init__(self, call: Call, binding: Binding, context: Context, parts_under: PartsUnder) -> None:
        self.call, self.weights = call, binding.bind(call.tensors)
        self._interceptor = Interceptor(call, binding.live, context, parts_under)
        self.journal = Journal(call, self._interceptor, binding.guard, context)
        self._may_restart = context.policy.any_size
        self.inputs: list[Any] = [*call.tensors, *call.sizes]
        """The engine always gets these as they were passed, so that it rounds the same way on every call."""
        self.fault: Reason | None = None
        """Why the engine left a piece to torch, in a replay that could not start again."""
        self.is_small = sum(tensor.nbytes for tensor in call.tensors) < _TOO_LARGE_TO_COPY

    def run(self, written: Collection[int], on_break: OnBreak, recorder: Recorder | None) -> Outcome:
        """Runs the block's own code, on copies of the inputs that it is known to write to."""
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
        """The result of the block's own code, after an attempt that was given up at or after a graph break."""
        with self._interceptor.installed(self.journal.reader(is_last=True), None) as on_break:
            return self.call.resume(on_break)

    def require_separate(self, written: Collection[int]) -> None:
        """A write into a copy would not show in another input on the same memory."""
        addresses = [storage_address(tensor) for tensor in self.inputs[: len(self.call.tensors)]]
        if any(addresses.count(addresses[position]) > 1 for position in written):
            raise Fallback("the block writes in place to an argument that shares memory with another")

    def finish(self, outcome: Outcome) -> Any:
        result = self.call.finish(outcome[0])
        if not outcome[1]:
            return result
        targets = {id(value): self.inputs[position].copy_(value) for position, value in outcome[1].items()}
        if type(result) in (tuple, list):
            return type(result)([targets.get(id(value), value) for value in result])
        return targets.get(id(result), result)
