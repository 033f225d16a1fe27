"""What a block's graph breaks returned, and the values that they left in the tensors which they were given.

Nothing tells us of a write in place, so a tensor is held as it is, and is copied before code runs that may write to it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ...graph.addresses import storage_address
from ...graph.tree import tensors_in
from ..weights.addresses import is_plain


class Answer:
    def __init__(self, result: Any, given: list[Tensor], is_from_a_layer: bool) -> None:
        self.result, self.given, self.is_from_a_layer = result, given, is_from_a_layer
        storages = [tensor.untyped_storage() for tensor in (*editable(result), *given)]
        self.memory = {storage.data_ptr(): storage.nbytes() for storage in storages}
        """The bytes that it holds at each address."""

    def play(self, given: Sequence[Tensor]) -> Any:
        """Leaves the same values in another attempt's arguments, and gives a result that may be written to."""
        pairs = [(old, new) for old, new in zip(self.given, given, strict=False) if old.shape == new.shape]
        for old, new in pairs:
            if new is not old:
                _write(new, old)
        return _with_copies(self.result, self.memory, {id(old): new for old, new in pairs})


class Answers:
    def __init__(self) -> None:
        self.entries: list[Answer | None] = []
        """One for each graph break so far, or None if it was freed."""
        self._first_values: dict[int, Tensor] = {}
        """Of the block's inputs, by their positions."""
        self._returned: list[tuple[Tensor, Tensor]] = []
        """The patches' own tensors among the results that were set aside, each with its copy."""

    @property
    def nbytes(self) -> int:
        copies = [*self._first_values.values(), *(copy for _, copy in self._returned)]
        return sum(sum(answer.memory.values()) for answer in self.entries if answer) + sum(c.nbytes for c in copies)

    @property
    def _last(self) -> Answer:
        assert self.entries[-1]
        return self.entries[-1]

    def protect(self, tensors: Sequence[Tensor], inputs: Sequence[Tensor] = ()) -> None:
        """Copies the answers' tensors and the block's `inputs` that share memory with these tensors."""
        if not (addresses := set(map(storage_address, tensors))):
            return
        for position, tensor in enumerate(inputs):
            if position not in self._first_values and storage_address(tensor) in addresses:
                self._first_values[position] = tensor.clone()
        for position, old in enumerate(self.entries):
            if old and not addresses.isdisjoint(old.memory):
                result, given = _with_copies((old.result, old.given), addresses, {})
                self.entries[position] = Answer(result, given, old.is_from_a_layer)

    def free_those_of_layers(self) -> None:
        self.entries = [None if answer and answer.is_from_a_layer else answer for answer in self.entries]

    def set_aside_the_last(self) -> bool:
        """Copies its result. Gives False if the patch wrote it over an earlier result, which a replay would lose."""
        made, given = editable(self._last.result), self._last.given
        own = set(map(storage_address, made)) - set(map(storage_address, given))
        is_sound = all(torch.equal(old, copy) for old, copy in self._returned if storage_address(old) in own)
        self.protect(made)
        for old, copy in zip(made, editable(self._last.result), strict=True):
            if given and storage_address(old) in own:
                self._returned.append((old, copy))
        return is_sound

    def rewind(self, inputs: Sequence[Tensor]) -> list[Answer | None]:
        """Gives the inputs their first values again."""
        self.protect([inputs[position] for position in self._first_values])
        for position, first in self._first_values.items():
            _write(inputs[position], first)
        return self.entries.copy()


def editable(value: Any) -> list[Tensor]:
    """The tensors in it that a replay can follow."""
    return list(filter(is_plain, tensors_in(value)))


def _with_copies(value: Any, addresses: Collection[int], made: dict[int, Tensor]) -> Any:
    """Copies the tensors at those addresses. One that appears twice gets one copy, which `made` may have already."""
    if type(value) in (tuple, list):
        return type(value)([_with_copies(item, addresses, made) for item in value])
    if type(value) is dict:
        return {name: _with_copies(item, addresses, made) for name, item in value.items()}
    if id(value) not in made and is_plain(value) and storage_address(value) in addresses:
        made[id(value)] = value.clone()
    return made.get(id(value), value)


def _write(target: Tensor, values: Tensor) -> None:
    """torch refuses a write to an expanded tensor."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(values[once])
