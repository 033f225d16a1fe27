"""One CUDA graph. Its inputs and outputs are copied through static buffers, so all graphs can share their memory.

A library may plan, search or allocate when it first sees a layout, and none of that is allowed in a capture. Under
cudaMallocAsync such a call can even end the process. So the function first runs eagerly on the static buffers.
"""

import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ...graph.spec import Spec
from . import driver
from .workspace import Workspace

Capturable = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
"""The function to capture. It takes the inputs and optional output buffers, and returns the outputs."""

_abandoned: list[torch.cuda.CUDAGraph] = []
"""Graphs whose capture could not be ended. They stay alive because torch's pinned-memory allocator points to them."""


class Capture:
    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Spec], workspace: Workspace, *, has_images: bool
    ) -> None:
        """Takes the static buffers. Each is channels last if its tensor is, or if it is 4D and `has_images` is set."""
        self.workspace, self._graph = workspace, torch.cuda.CUDAGraph()
        buffers = workspace.buffers([*map(Spec.of, inputs), *outputs], has_images)
        self._inputs, self._outputs = buffers[: len(inputs)], buffers[len(inputs) :]
        self._by_type: dict[tuple[torch.dtype, int], list[int]] = {}
        """Input positions by dtype and rank. Each group is copied in one launch."""
        for position, tensor in enumerate(inputs):
            self._by_type.setdefault((tensor.dtype, tensor.ndim), []).append(position)

    def run_eagerly(self, function: Capturable, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Launches the kernels eagerly on the static buffers, as a replay would. This must precede `record`."""
        return self._through_buffers(inputs, lambda: self._run(function))

    def record(self, function: Capturable) -> None:
        with _capturing(self._graph, self.workspace):
            self._run(function)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._through_buffers(inputs, self._graph.replay)

    def _through_buffers(self, inputs: Sequence[Tensor], launch: Callable[[], None]) -> list[Tensor]:
        for positions in self._by_type.values():
            torch._foreach_copy_([self._inputs[i] for i in positions], [inputs[i] for i in positions])
        launch()
        return [buffer.clone() for buffer in self._outputs]

    def _run(self, function: Capturable) -> None:
        for buffer, result in zip(self._outputs, function(self._inputs, self._outputs), strict=True):
            if result is not buffer:
                buffer.copy_(result)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, workspace: Workspace) -> Iterator[None]:
    """Captures into `graph`, without the sync and `empty_cache` of `torch.cuda.graph`, which are too slow per block."""
    collecting = gc.isenabled()
    gc.disable()  # Collecting another graph in the middle of this one would invalidate it.
    # torch keeps cuBLAS a scratch buffer for each stream and may free it at any time. Dropping it before and after
    # makes it a temporary of this graph.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.cuda.stream(workspace.stream):
            graph.capture_begin(pool := workspace.pool, capture_error_mode="thread_local")
            try:
                yield
            except BaseException as error:
                workspace.pool = torch.cuda.graph_pool_handle()  # torch cannot use the old one again.
                _free_temporaries(error)
                raise
            finally:
                with driver.relaxed_capture():  # Another thread's cuBLAS may have made a buffer in the meantime.
                    torch._C._cuda_clearCublasWorkspaces()
                _end(graph, pool, workspace)
    finally:
        if collecting:
            gc.enable()


def _free_temporaries(error: BaseException | None) -> None:
    """Clears the traceback's frames. They hold captured tensors, and freeing one after capture aborts the process."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _end(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], workspace: Workspace) -> None:
    """Ends the capture. If the driver invalidated it, also takes torch's allocator and RNG out of capture mode."""
    try:
        graph.capture_end()
    except RuntimeError:
        _abandoned.append(graph)
        workspace.pool = torch.cuda.graph_pool_handle()
        _stop_allocating(workspace.device.index, pool)
        (fresh := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=workspace.device)
        fresh.capture_end()  # Ending one capture takes the generator out of both.
        raise


def _stop_allocating(device: int, pool: tuple[int, int]) -> None:
    """Stops routing allocations to `pool`. The function for that has another name in older versions of torch."""
    functions = vars(torch._C)
    (functions.get("_cuda_endAllocateToPool") or functions["_cuda_endAllocateCurrentStreamToPool"])(device, pool)
