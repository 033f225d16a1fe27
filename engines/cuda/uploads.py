"""Uploads offloaded weights and LoRA factors on a side stream, so that a copy overlaps the previous layer's GEMM."""

import functools
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_PENDING_BYTES = 32 << 20
"""The maximum bytes of uploads that the GPU has not yet consumed when another upload starts."""

_pending: deque[tuple[torch.cuda.Event, int]] = deque()
"""Recent uploads: an event recorded just before the first use of each, and its size in bytes."""


def on_device(tensors: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """Returns the tensors on `device`, ready for the current stream. Tensors that are already there are not copied."""
    if not (absent := [tensor for tensor in tensors if tensor.device != device]):
        return tensors
    while _pending and (_pending[0][0].query() or sum(nbytes for _, nbytes in _pending) > _MAX_PENDING_BYTES):
        _pending.popleft()[0].synchronize()
    current, side = torch.cuda.current_stream(device), _upload_stream(device)
    with torch.cuda.stream(side):
        copies = {id(tensor): tensor.to(device, non_blocking=True) for tensor in absent}
    current.wait_stream(side)
    for copy in copies.values():
        copy.record_stream(current)
    _pending.append((current.record_event(), sum(tensor.nbytes for tensor in absent)))
    return [copies.get(id(tensor), tensor) for tensor in tensors]


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
