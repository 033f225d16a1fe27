"""The CUDA engine: fusion passes, Triton kernels, CUDA graphs."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from ...graph.edit import copied
from ..base import Engine, Executable, first_line
from .dispatch import Function
from .ledger import ledger
from .passes import fuse
from .runner import CudaExecutable

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class CudaEngine(Engine):
    name = "cuda"

    def __init__(self) -> None:
        self.capture = True
        """False launches the same kernels without CUDA graphs."""
        self._notes: set[str] = set()
        self._unfused: str | None = None

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cuda" or torch.version.cuda is None:
            return f"it needs an NVIDIA GPU and a CUDA build of torch, but the model runs on {device}"
        return None if dtype in _DTYPES else f"it computes in float16, bfloat16 or float32, not {dtype}"

    def kernels(self) -> Mapping[Function, Function] | str:
        """The kernels, or why there are none."""
        return _triton_kernels()

    def compile(self, graph: fx.Graph) -> Executable:
        graph, kernels = copied(graph), self.kernels()
        if isinstance(kernels, str):
            self._unfused, kernels = f"graphs are not fused because {kernels}", {}
        else:
            fuse(graph)
        return CudaExecutable(graph, kernels, self._notes, lambda: self.capture)

    def take_notes(self) -> Sequence[str]:
        notes = [*self._notes, *filter(None, [self._unfused])]
        self._notes.clear()
        return notes

    def held_memory(self) -> int:
        return ledger.held()

    def limit_memory(self, nbytes: float) -> None:
        ledger.limit(nbytes)


@functools.cache
def _triton_kernels() -> Mapping[Function, Function] | str:
    if torch.cuda.get_device_capability() < (8, 0):
        return "Triton needs an RTX 30 series card or newer"
    try:
        import triton

        from .kernels import KERNELS

        triton.runtime.driver.active.get_current_target()  # Builds Triton's driver module, which takes a C compiler.
    except ImportError:
        return "Triton 3.4 or later is missing (pip install triton, or triton-windows on Windows)"
    except Exception as error:
        return f"Triton does not start: {first_line(error)}"
    return KERNELS
