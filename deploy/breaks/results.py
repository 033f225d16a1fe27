"""Stores what a block's graph breaks returned, and the values that they left in their tensor arguments.

In-place writes cannot be observed, so a tensor is held by reference and cloned before code that may write to it runs.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ...graph.addresses import storage_address
from ...graph.tree import tensors_in
from ..weights.addresses import is_plain


class BreakResult:
    """One graph break's return value, and the tensor arguments (`given`) that it may have written to."""

    def __init__(self, result: Any, given: list[Tensor], is_from_a_layer: bool) -> None:
        self.result, self.given, self.is_from_a_layer = result, given, is_from_a_layer
        storages = [tensor.untyped_storage() for tensor in (*editable(result), *given)]
        self.memory = {storage.data_ptr(): storage.nbytes() for storage in storages}
        """The size in bytes of each storage that this result keeps alive, by address."""

    def play(self, given: Sequence[Tensor]) -> Any:
        """Repeats the graph break's writes on another attempt's arguments. Returns a writable copy of its result."""
        pairs = [(old, new) for old, new in zip(self.given, given, strict=False) if old.shape == new.shape]
        for old, new in pairs:
            if new is not old:
                _write(new, old)
        return _with_copies(self.result, self.memory, {id(old): new for old, new in pairs})


class BreakResults:
    """The saved results of one block call's graph breaks, in order, with what is needed to rewind its inputs."""

    def __init__(self) -> None:
        self.entries: list[BreakResult | None] = []
        """One entry per graph break so far. A freed entry is None."""
        self._original_inputs: dict[int, Tensor] = {}
        """Clones of the block's inputs from before a graph break could write to them, by position."""
        self._returned: list[tuple[Tensor, Tensor]] = []
        """Each returned tensor that a patch allocated itself, paired with its clone, to detect a reused buffer."""

    @property
    def nbytes(self) -> int:
        copies = [*self._original_inputs.values(), *(copy for _, copy in self._returned)]
        return sum(sum(saved.memory.values()) for saved in self.entries if saved) + sum(c.nbytes for c in copies)

    @property
    def _last(self) -> BreakResult:
        assert self.entries[-1]
        return self.entries[-1]

    def protect(self, tensors: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> None:
        """Clones the saved tensors and the block's `inputs` that alias `tensors`, which are about to be written to."""
        if not (addresses := set(map(storage_address, tensors))):
            return
        for position, tensor in enumerate(inputs):
            if position not in self._original_inputs and storage_address(tensor) in addresses:
                self._original_inputs[position] = tensor.clone()
        for position, old in enumerate(self.entries):
            if old and not addresses.isdisjoint(old.memory):
                result, given = _with_copies((old.result, old.given), addresses, {})
                self.entries[position] = BreakResult(result, given, old.is_from_a_layer)

    def free_layer_results(self) -> None:
        self.entries = [None if saved and saved.is_from_a_layer else saved for saved in self.entries]

    def clone_last_result(self) -> bool:
        """Clones the last result.

        Returns False if the patch wrote it over an earlier one, which a replay would lose.
        """
        made, given = editable(self._last.result), self._last.given
        allocated = set(map(storage_address, made)) - set(map(storage_address, given))
        is_sound = all(torch.equal(old, copy) for old, copy in self._returned if storage_address(old) in allocated)
        self.protect(made)
        for old, copy in zip(made, editable(self._last.result), strict=True):
            if given and storage_address(old) in allocated:
                self._returned.append((old, copy))
        return is_sound

    def rewind(self, inputs: Sequence[Tensor]) -> list[BreakResult | None]:
        """Restores the inputs' original values, and returns the saved results for playback."""
        self.protect([inputs[position] for position in self._original_inputs])
        for position, first in self._original_inputs.items():
            _write(inputs[position], first)
        return self.entries.copy()


def editable(value: Any) -> list[Tensor]:
    """Returns the plain strided tensors nested in `value`, the only ones whose writes a replay can follow."""
    return list(filter(is_plain, tensors_in(value)))


def _with_copies(value: Any, addresses: Collection[int], made: dict[int, Tensor]) -> Any:
    """Returns `value` with its tensors at `addresses` cloned. `made` memoises the clones by the original's id."""
    if type(value) in (tuple, list):
        return type(value)([_with_copies(item, addresses, made) for item in value])
    if type(value) is dict:
        return {name: _with_copies(item, addresses, made) for name, item in value.items()}
    if id(value) not in made and is_plain(value) and storage_address(value) in addresses:
        made[id(value)] = value.clone()
    return made.get(id(value), value)


def _write(target: Tensor, values: Tensor) -> None:
    """Copies `values` into `target`, which may be expanded, although torch refuses a write to such a tensor."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(values[once])
