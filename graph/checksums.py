"""Detects any write to a set of tensors, by hashing all their bytes in place."""

import zlib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .addresses import Storages, bytes_at

Hash = Callable[[Tensor], Tensor]
"""A function from an int64 table of (address, byte count) spans to one row of digests per span."""

hash_kernels: dict[torch.device, Hash] = {}
"""The hash kernel that an engine has registered for each device. Any other device's memory is hashed on the CPU."""


class Checksums:
    """Digests of the current values of tensors on one device. It keeps none alive, and reads no freed memory."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        tensors = [tensor for tensor in tensors if tensor.numel()]
        self._storages = [Storages(tensors)]
        self._state: tuple[Tensor, Tensor, Hash] | None = None
        if tensors:
            device = tensors[0].device
            spans = torch.tensor(list(dict.fromkeys(map(_span, tensors)))).to(device, non_blocking=True)
            function = hash_kernels.get(device, _hash_on_cpu)
            self._state = spans, function(spans), function

    @classmethod
    def joined(cls, parts: Sequence["Checksums"]) -> "Checksums":
        """Returns checksums that verify all the `parts` in one launch."""
        whole = cls()
        whole._storages = [storages for part in parts for storages in part._storages]
        if states := [part._state for part in parts if part._state]:
            spans, digests, functions = zip(*states, strict=True)
            whole._state = torch.cat(spans), torch.cat(digests), functions[0]
        return whole

    def compare(self) -> Callable[[], bool]:
        """Launches the comparison. The returned function waits for it, and returns True if nothing has changed."""
        are_alive = all(storages.are_alive for storages in self._storages)
        if not (are_alive and self._state):
            return lambda: are_alive
        spans, digests, function = self._state
        is_equal = (function(spans) == digests).all().to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(spans.device).record_event() if spans.is_cuda else None

        def are_unchanged() -> bool:
            if arrived:
                arrived.synchronize()
            return bool(is_equal)

        return are_unchanged


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


def _hash_on_cpu(spans: Tensor) -> Tensor:
    digests = [[zlib.crc32(bytes_at(spans.device, *span).cpu().numpy().data)] for span in spans.tolist()]
    return torch.tensor(digests, device=spans.device)
