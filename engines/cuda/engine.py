"""The CUDA engine: fusion passes, shipped kernels, CUDA graphs."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from ...graph.edit import calls, copied
from ...graph.fallback import Note, Reason
from ..base import BoundGraph, Capturing, Engine, Executable, Operation
from . import choice, foreign, fused
from .budget import budget
from .called_layers import CalledLayersExecutable, needs_warm_up
from .dispatch import Function
from .eager import SharedPlans
from .executable import CudaBoundGraph, CudaExecutable, eager_launches
from .kernels import KERNELS
from .passes import finish, fp8, fuse, images, tidy, two_level
from .plan import full_graph_plan, linear_flops, subgraph_plan
from .streamed import TunedLinears
from .support import require_kernels
from .tunables import CLASSES, ShapeClass

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class CudaEngine(Engine):
    name = "cuda"
    any_size = calls_layers = True

    def __init__(self) -> None:
        self._capturing: Capturing | None = lambda device, nbytes: nullcontext()
        self._notes: set[str] = set()
        self._choices = choice.Choices(torch.device("cpu"), "library")
        self._selection: fp8.Selection | None = None
        self._quantized: dict[fp8.Selection, CudaEngine] = {}

    @property
    def full_graphs(self) -> bool:
        return not self.graphs_are_off

    @property
    def graphs_are_off(self) -> bool:
        return self._capturing is None or not budget.admits_captures

    def why_unavailable(self, device: torch.device, dtype: torch.dtype) -> Reason | None:
        if device.type != "cuda" or torch.version.cuda is None:
            return Reason(
                f"it needs an NVIDIA GPU and a CUDA build of torch, but the model runs on {device}",
                summary="OneDiff needs an NVIDIA GPU, and this model does not run on one.",
            )
        if dtype in _DTYPES:
            return None
        return Reason(
            f"it computes in float16, bfloat16 or float32, not {dtype}",
            summary="This model computes in a precision that OneDiff does not support.",
        )

    def require(self, device: torch.device) -> None:
        require_kernels(device)
        self._choices = choice.Choices(device, choice.setting())

    def kernels(self) -> Mapping[Function, Function]:
        return self._kernel_table

    @cached_property
    def _kernel_table(self) -> Mapping[Function, Function]:
        return KERNELS | {operation: partial(self._call_tuned, operation) for operation in CLASSES}

    def _prefers_ours(self, shape: ShapeClass) -> bool:
        return self._choices.winner(shape) != choice.TORCH

    def _call_tuned(self, operation: Function, *args: Any, **kwargs: Any) -> Any:
        return self._choices.call(operation, *args, **kwargs)

    def prepare(self, capturing: Capturing | None) -> None:
        self._capturing = capturing

    def has_fp8(self) -> bool:
        return torch.cuda.get_device_capability() >= (8, 9)

    def quantized(self, percentage: int, density: int) -> "CudaEngine | None":
        if not self.has_fp8():
            return None
        selection = fp8.Selection(percentage, density)
        if selection not in self._quantized:
            engine = self._quantized[selection] = copy.copy(self)
            vars(engine).pop("_kernel_table", None)  # Its tuned entries are bound to `self`.
            engine.lossy, engine._selection, engine._notes = True, selection, set()
            engine.any_size = False  # Which GEMMs run in fp8 depends on the size.
        self._quantized[selection]._choices = self._choices
        return self._quantized[selection]

    def compile(self, graph: fx.Graph) -> Executable:
        graph, flops, remarks = _for_any_strides(graph), linear_flops(graph), list[str]()
        fuse(graph, self._prefers_ours)
        if self._selection and fp8.quantize(graph, self._selection):
            remarks.append(Note("fp8 matrix multiplications (lossy)", "Quantization (lossy) is applied."))
        two_level.take_gemms(graph, self._prefers_ours)
        two_level.take_convolutions(graph, self._prefers_ours)
        linears = TunedLinears(self._prefers_ours, self.kernel_for(fused.two_level_linear))
        for node in calls(graph, "call_layer"):
            node.target = linears.call_layer
        finish(graph)
        if not self._capturing:
            remarks.append(
                Note(
                    "kernels are launched one by one because CUDA graphs are switched off by a flag of ComfyUI",
                    "ComfyUI was started with --disable-cuda-graphs or --disable-comfy-compiler, which costs "
                    "some of the speed-up.",
                    costs_speed=True,
                )
            )
        executable = CalledLayersExecutable if self._capturing and needs_warm_up(graph) else CudaExecutable
        return executable(graph, subgraph_plan(graph, flops, self._capturing), self.kernels(), self._notes, remarks)

    def adopt(self, kind: Hashable, operation: Operation, inputs: Sequence[torch.Tensor]) -> Operation | None:
        return foreign.adopt(kind, operation, inputs) if self._capturing else operation

    def kernel_for(self, operation: Function) -> Function:
        return self.kernels().get(operation, operation)

    def eager_mode(self) -> AbstractContextManager[Any]:
        return SharedPlans()

    def uncaptured(self) -> AbstractContextManager[Any]:
        return eager_launches()

    def compile_full_graph(self, graph: fx.Graph) -> Executable:
        images.join_channels(graph := _for_any_strides(graph))
        return CudaExecutable(graph, full_graph_plan(graph, self._capturing), {}, self._notes)

    def is_captured(self, bound: BoundGraph) -> bool:
        return isinstance(bound, CudaBoundGraph) and bound.is_captured()

    def take_notes(self) -> Sequence[str]:
        notes = list(self._notes)
        self._notes.clear()
        return notes

    @property
    def was_denied_memory(self) -> bool:
        return budget.denied

    def held_memory(self) -> int:
        return budget.held()

    def spare_memory(self) -> float:
        return budget.spare()

    def limit_memory(self, nbytes: float, copies: float = math.inf) -> None:
        budget.limit(nbytes, copies)
        self._choices.forget()

    def release_memory(self) -> None:
        budget.release()


def _for_any_strides(graph: fx.Graph) -> fx.Graph:
    """Returns a copy of the graph that accepts any strides, since those of the static buffers may differ."""
    graph = copied(graph)
    tidy.free_layouts(graph)
    return graph
