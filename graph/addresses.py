"""Reads and copies parts of many tensors at once, by address.

A model has over a thousand weights, and a torch call for each would take a tenth of a step. This module indexes one
tensor that spans the device's address space instead.
"""

import functools
import math
import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

_FIRST_ADDRESS, _SPAN = 4096, 1 << 56
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def storage_address(tensor: Tensor) -> int:
    """Returns the address of the tensor's storage, which all its views share."""
    return tensor.untyped_storage().data_ptr()


def bytes_at(device: torch.device, address: int, nbytes: int) -> Tensor:
    return _memory(device, 1).narrow(0, address - _FIRST_ADDRESS, nbytes)


class Storages:
    """Weak references to many tensors' storages, with a constant-time check that none has been freed."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._freed: list[object] = []
        self._references = [weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in tensors]

    @property
    def are_alive(self) -> bool:
        return not self._freed


class Mirror:
    """Copies many small contiguous tensors in two kernel launches. It keeps their storages alive."""

    def __init__(self, originals: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        both, device = (*originals, *copies), originals[0].device
        word = math.gcd(8, *map(Tensor.data_ptr, both), *(tensor.nbytes for tensor in both))
        self._storages, self._memory = [tensor.untyped_storage() for tensor in both], _memory(device, word)
        self._from, self._to = _words(originals, word), _words(copies, word)

    def __call__(self) -> None:
        self._memory.index_copy_(0, self._to, self._memory.take(self._from))


@functools.cache
def _memory(device: torch.device, word: int) -> Tensor:
    with torch.inference_mode(False):
        storage = torch._C._construct_storage_from_data_pointer(_FIRST_ADDRESS, device, _SPAN)
        return torch.empty(0, dtype=_WORDS[word], device=device).set_(storage)


def _words(tensors: Sequence[Tensor], word: int) -> Tensor:
    """Returns the indices into `_memory` of every word of these contiguous tensors."""
    table = torch.tensor([[(t.data_ptr() - _FIRST_ADDRESS) // word, t.nbytes // word] for t in tensors])
    total = int(table[:, 1].sum())
    starts, lengths = table.to(tensors[0].device, non_blocking=True).T
    shifts = (starts - lengths.cumsum(0) + lengths).repeat_interleave(lengths, output_size=total)
    return torch.arange(total, device=shifts.device) + shifts
