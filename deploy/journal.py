"""Makes sure that opaque code runs once per real call, however often its block is tried.

A later attempt is given the results that the patches returned. A patch may also edit one of the block's inputs in
place, so each attempt starts from the inputs' first values, and the edits are made again at the same points.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ..graph.tree import tensors_in
from .call import Call, OnBreak


class PatchFailed(BaseException):
    """Carries a patch's own exception past the handlers that are meant for an engine's faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Journal:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._entries: list[tuple[Any, dict[int, Tensor]]] = []
        """Each patch's result, and the values that it left in the inputs which it was given, by their positions."""
        self._first_values: dict[int, Tensor] = {}

    def reader(self) -> OnBreak:
        """Answers one attempt's graph breaks: from the journal as far as it goes, and then by calling the patches."""
        earlier, inputs = self._entries.copy(), self._call.tensors
        for position, first in self._first_values.items():
            inputs[position].copy_(first)

        def on_break(site: Hashable, arguments: Any) -> Any:
            if earlier:
                result, edits = earlier.pop(0)
                for position, values in edits.items():
                    inputs[position].copy_(values)
                return result
            storages = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(arguments)}
            exposed = [i for i, tensor in enumerate(inputs) if tensor.untyped_storage().data_ptr() in storages]
            for position in exposed:
                if position not in self._first_values:
                    self._first_values[position] = inputs[position].clone()
            try:
                result = self._call.invoke(site, arguments)
            except Exception as error:
                raise PatchFailed(error) from None
            self._entries.append((result, {position: inputs[position].clone() for position in exposed}))
            return result

        return on_break
