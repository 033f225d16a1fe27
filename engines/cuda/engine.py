"""The CUDA engine: fusion passes, Triton kernels, CUDA graphs."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from ...graph.edit import copied
from ...graph.fallback import Fallback, Reason
from ..base import Engine, Executable
from . import startup
from .budget import budget
from .dispatch import Function
from .passes import fp8, fuse
from .plan import full_graph_plan, piece_plan
from .runner import CudaExecutable

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_PIXELS_THAT_HIDE_LAUNCHES = 640
"""Latent pixels for each multiprocessor, below which SDXL without graphs keeps an H100 waiting for the host."""


class CudaEngine(Engine):
    name = "cuda"

    def __init__(self) -> None:
        self.capture = True
        """False launches the same kernels without CUDA graphs."""
        self._notes: set[str] = set()
        self._selection: fp8.Selection | None = None
        self._quantized: dict[fp8.Selection, CudaEngine] = {}

    @property
    def full_graphs(self) -> bool:
        return self.capture and not budget.short

    def why_unavailable(self, device: torch.device, dtype: torch.dtype) -> Reason | None:
        if device.type != "cuda" or torch.version.cuda is None:
            return Reason(f"it needs an NVIDIA GPU and a CUDA build of torch, but the model runs on {device}")
        return None if dtype in _DTYPES else Reason(f"it computes in float16, bfloat16 or float32, not {dtype}")

    def kernels(self) -> Mapping[Function, Function] | str:
        """The kernels, or why there are none."""
        return startup.kernels()

    def prepare(self, dtype: torch.dtype, *, transformers: bool, capture: bool) -> None:
        self.capture = capture
        startup.compile_ahead(dtype, transformers)

    def has_fp8(self) -> bool:
        return torch.cuda.get_device_capability() >= (8, 9)

    def quantized(self, percentage: int, density: int) -> "CudaEngine | None":
        if not self.has_fp8():
            return None
        selection = fp8.Selection(percentage, density)
        if selection not in self._quantized:
            engine = self._quantized[selection] = copy.copy(self)
            engine.lossy, engine._selection, engine._notes = True, selection, set()
        return self._quantized[selection]

    def compile(self, graph: fx.Graph) -> Executable:
        graph, kernels, remarks = copied(graph), self.kernels(), []
        if isinstance(kernels, str):
            remarks, kernels = [f"graphs are not fused because {kernels}"], {}
        else:
            fuse(graph)
            if self._selection and fp8.quantize(graph, self._selection):
                remarks = ["fp8 products (lossy)"]
        return CudaExecutable(graph, piece_plan(graph, capture=self.capture), kernels, self._notes, remarks)

    def compile_full_graph(self, graph: fx.Graph) -> Executable:
        if (plan := full_graph_plan(graph)) is None:
            raise Fallback("the model is better run block by block")
        return CudaExecutable(copied(graph), plan, {}, self._notes)

    def take_notes(self) -> Sequence[str]:
        notes = list(self._notes)
        self._notes.clear()
        return notes

    def needs_room(self, latent: torch.Tensor) -> bool:
        """Without graphs, our launches cost the host more than torch's."""
        processors = torch.cuda.get_device_properties(latent.device).multi_processor_count if latent.is_cuda else 0
        return latent.numel() // latent.shape[1] < processors * _PIXELS_THAT_HIDE_LAUNCHES

    def held_memory(self) -> int:
        return budget.held()

    def limit_memory(self, nbytes: float) -> None:
        budget.limit(nbytes)
