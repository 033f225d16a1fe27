"""What the steps of one call of a block share. The block's code may run several times, and must leave no trace."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from ..graph.fallback import Fallback
from ..graph.recorder import Recorder
from .binding import Binding
from .call import Call, OnBreak
from .copies import Copies
from .journal import Journal

_TOO_LARGE_TO_COPY = 256 << 20
"""A second copy of one of the VAE's largest tensors would set the peak of the whole workflow's memory."""

Outcome = tuple[Any, dict[int, Tensor]]
"""What `Call.run` gives, and by position the values that the block leaves in the inputs which it writes to."""


class Attempt:
    def __init__(self, call: Call, binding: Binding, copies: Copies) -> None:
        self.call, self.weights = call, binding.bind(call.tensors)
        self.journal, self._live = Journal(call, binding.live, binding.guard, copies), binding.live
        self.inputs: list[Any] = [*call.tensors, *call.sizes]
        """The engine always gets these as they were passed, so that it rounds the same way on every call."""
        self.is_small = sum(tensor.nbytes for tensor in call.tensors) < _TOO_LARGE_TO_COPY

    def run(self, written: Collection[int], on_break: OnBreak, recorder: Recorder | None) -> Outcome:
        """Runs the block's own code, on copies of the inputs that it is known to write to."""
        call, copies = self.call, {position: self.call.tensors[position].clone() for position in written}
        by_id, args, kwargs = {id(call.tensors[at]): copy for at, copy in copies.items()}, call.args, call.kwargs
        if copies:
            call.args = tuple([by_id.get(id(value), value) for value in args])
            call.kwargs = {name: by_id.get(id(value), value) for name, value in kwargs.items()}
        try:
            with self._live.intercepted(on_break, recorder):
                return call.run(on_break, recorder), copies
        finally:
            call.args, call.kwargs = args, kwargs

    def resume(self) -> Any:
        """The result of the block's own code, after an attempt that was given up at or after a graph break."""
        on_break = self.journal.reader()
        with self._live.intercepted(on_break, None):
            return self.call.resume(on_break)

    def require_separate(self, written: Collection[int]) -> None:
        """A write into a copy would not show in another input on the same memory."""
        addresses = [tensor.untyped_storage().data_ptr() for tensor in self.inputs[: len(self.call.tensors)]]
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
