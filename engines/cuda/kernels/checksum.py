"""Hashes spans of device memory in one launch, to detect writes to the sources of weight copies."""

import torch
from torch import Tensor

from .launch import Kernel

_PROGRAMS_PER_SPAN, _BLOCK = 64, 2048
_checksum = Kernel("checksum")


def checksum(spans: Tensor) -> Tensor:
    digests = spans.new_empty((len(spans), _PROGRAMS_PER_SPAN))
    with torch.cuda.device_of(spans):
        _checksum((_PROGRAMS_PER_SPAN, len(spans), 1), spans, digests, BLOCK=_BLOCK)
    return digests
