"""Reads and copies parts of many tensors at once, by address.

A model has over a thousand weights, and a torch call for each would take a tenth of a step. These classes index one
tensor that spans the device's address space instead.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

_FIRST_ADDRESS, _SPAN = 4096, 1 << 56
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def storage_address(tensor: Tensor) -> int:
    """A tensor and its views have the same one."""
    return tensor.untyped_storage().data_ptr()


class Storages:
    """Tells at once whether the memory of any of many tensors has been freed, without keeping it."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._freed: list[object] = []
        self._references = [weakref.ref(tensor.untyped_storage(), self._freed.append) for tensor in tensors]

    @property
    def are_alive(self) -> bool:
        return not self._freed


class Samples:
    """Some of the values that tensors have now, among them one from every row, column and channel.

    So a LoRA shows in them, and so does the scaling of a layer or of any one of its channels. They keep no tensor
    alive, and read none that has been freed.
    """

    def __init__(self, tensors: Sequence[Tensor] = (), earlier: "Samples | None" = None) -> None:
        """It takes the places from the `earlier` samples if those were of the same memory."""
        tensors = [tensor for tensor in tensors if tensor.numel()]
        self._storages = [Storages(tensors)]
        self._taken: tuple[Tensor, Tensor] | None = None
        """The places of the samples, and their values."""
        self._layouts = [(t.data_ptr(), t.shape, t.stride(), t.element_size(), t.device) for t in tensors]
        if tensors:
            known = earlier._taken if earlier and earlier._layouts == self._layouts else None
            places = known[0] if known else _places([_diagonal(*each[1:]) for each in self._layouts], tensors, 8)
            self._taken = places, _memory(places.device, 8).take(places)

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        whole, taken = cls(), [part._taken for part in parts if part._taken]
        whole._storages = [storages for part in parts for storages in part._storages]
        whole._layouts = [layout for part in parts for layout in part._layouts]
        if taken:
            whole._taken = torch.cat([places for places, _ in taken]), torch.cat([values for _, values in taken])
        return whole

    def compare(self) -> Callable[[], bool]:
        """Gives a function that tells whether the values are unchanged. It does not wait for later launches."""
        are_alive = all(storages.are_alive for storages in self._storages)
        if not (are_alive and self._taken):
            return lambda: are_alive
        places, values = self._taken
        verdict = (_memory(places.device, 8).take(places) == values).all().to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(places.device).record_event() if places.is_cuda else None

        def are_unchanged() -> bool:
            if arrived:
                arrived.synchronize()
            return bool(verdict)

        return are_unchanged


class Mirror:
    """Copies many small contiguous tensors in two launches. It keeps their memory."""

    def __init__(self, originals: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        both, device = (*originals, *copies), originals[0].device
        word = math.gcd(8, *map(Tensor.data_ptr, both), *(tensor.nbytes for tensor in both))
        offsets = [_diagonal((tensor.nbytes // word,), (1,), word, device) for tensor in originals]
        self._storages, self._memory = [tensor.untyped_storage() for tensor in both], _memory(device, word)
        self._from, self._to = _places(offsets, originals, word), _places(offsets, copies, word)

    def __call__(self) -> None:
        self._memory.index_copy_(0, self._to, self._memory.take(self._from))


@functools.cache
def _memory(device: torch.device, word: int) -> Tensor:
    with torch.inference_mode(False):
        storage = torch._C._construct_storage_from_data_pointer(_FIRST_ADDRESS, device, _SPAN)
        return torch.empty(0, dtype=_WORDS[word], device=device).set_(storage)


def _places(offsets: list[Tensor], tensors: Sequence[Tensor], word: int) -> Tensor:
    """The words of `_memory` that hold the bytes at these offsets into these tensors."""
    joined = torch.cat(offsets)
    table = torch.tensor([[tensor.data_ptr() for tensor in tensors], list(map(len, offsets))])
    starts, lengths = table.to(joined.device, non_blocking=True)
    return (joined + starts.repeat_interleave(lengths, output_size=len(joined)) - _FIRST_ADDRESS) // word


@functools.lru_cache(maxsize=256)
def _diagonal(shape: Sequence[int], strides: Sequence[int], itemsize: int, device: torch.device) -> Tensor:
    """The byte offsets of a diagonal that wraps round each axis until it has run along the longest."""
    steps = torch.arange(max(shape, default=1), device=device)
    return sum((steps % size * stride for size, stride in zip(shape, strides, strict=True)), steps * 0) * itemsize
