"""The memory that all CUDA graphs on a device share. They run one at a time, and none keeps state in it."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...graph.spec import Spec
from . import driver

_SMALLEST_BUFFER = 1 << 16


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = _capture_stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self.captures = 0
        self.temporaries = 0
        """Estimated peak bytes of temporaries of the largest capture."""
        self._buffers: dict[tuple[int, int], Tensor] = {}

    @property
    def nbytes(self) -> int:
        return self.temporaries + sum(buffer.nbytes for buffer in self._buffers.values())

    def missing(self, specs: Sequence[Spec]) -> int:
        """Returns the bytes that `buffers` would allocate."""
        return sum(key[0] for key in _keys(specs) if key not in self._buffers)

    def buffers(self, specs: Sequence[Spec], has_images: bool) -> list[Tensor]:
        """Returns disjoint static buffers for one capture. Images are channels last; videos keep their layout."""
        tensors = []
        for spec, key in zip(specs, _keys(specs), strict=True):
            # An inference tensor could not be written by a later call from outside inference mode.
            with torch.inference_mode(False):
                if key not in self._buffers:
                    self._buffers[key] = torch.empty(key[0], dtype=torch.uint8, device=self.device)
                flat = self._buffers[key][: spec.nbytes].view(spec.dtype)
                if (has_images and len(spec.shape) == 4) or (len(spec.shape) in (4, 5) and spec.stride[1] == 1):
                    batch, channels, *sides = spec.shape
                    tensors.append(flat.view(batch, *sides, channels).movedim(-1, 1))
                else:
                    tensors.append(flat.view(spec.shape))
        return tensors


def _keys(specs: Sequence[Spec]) -> Iterator[tuple[int, int]]:
    """Yields each tensor's buffer key: its size, rounded up to a power of two for reuse across shapes, and an index."""
    taken: Counter[int] = Counter()
    for spec in specs:
        size = max(_SMALLEST_BUFFER, 1 << (spec.nbytes - 1).bit_length())
        yield size, taken[size]
        taken[size] += 1


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns a high-priority stream. torch reuses a few streams round-robin, and few callers use this priority."""
    return torch.cuda.Stream(device, priority=-1)


def trim(device: torch.device) -> None:
    """Frees the memory of deleted graphs, which the driver keeps under cudaMallocAsync until asked."""
    torch.cuda.synchronize(device)
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        driver.library().cuDeviceGraphMemTrim(device.index)
