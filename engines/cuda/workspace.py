"""The memory that all captures on a device share. They run one after another, and none leaves anything in it."""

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
        """Estimated bytes that the hungriest capture allocates while it runs."""
        self._buffers: dict[tuple[int, int], Tensor] = {}

    @property
    def nbytes(self) -> int:
        return self.temporaries + sum(buffer.nbytes for buffer in self._buffers.values())

    def missing(self, specs: Sequence[Spec]) -> int:
        """The bytes that `buffers` would allocate."""
        return sum(key[0] for key in _keys(specs) if key not in self._buffers)

    def buffers(self, specs: Sequence[Spec], has_images: bool) -> list[Tensor]:
        """Separate tensors for one capture's inputs and outputs. Images are channels last; videos stay as they are."""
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
    """Each tensor's size, rounded up to a power of two so that other picture sizes share it, and a count."""
    taken: Counter[int] = Counter()
    for spec in specs:
        size = max(_SMALLEST_BUFFER, 1 << (spec.nbytes - 1).bit_length())
        yield size, taken[size]
        taken[size] += 1


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals the same few streams out in turn, and hardly anyone else asks for those of this priority."""
    return torch.cuda.Stream(device, priority=-1)


def trim(device: torch.device) -> None:
    """Under cudaMallocAsync the driver keeps the memory of deleted graphs until it is asked for it."""
    torch.cuda.synchronize(device)
    if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        driver.library().cuDeviceGraphMemTrim(device.index)
