"""One CUDA graph, with the copies in and out that make it safe to share its memory with all the others.

A library may plan, search or allocate when it first meets a layout, and none of that is allowed in a capture. Under
cudaMallocAsync such a call can even end the process. So the program first runs by hand on the capture's own buffers.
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

Program = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
"""It takes the inputs, and buffers that it may use for its outputs."""

_abandoned: list[torch.cuda.CUDAGraph] = []
"""The graphs whose capture could not be ended. torch's allocator of pinned memory still points to them."""


class Capture:
    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Spec], workspace: Workspace, *, has_images: bool
    ) -> None:
        """A buffer is channels last if its tensor is, or with `has_images` if it has four axes."""
        self.workspace, self._graph = workspace, torch.cuda.CUDAGraph()
        buffers = workspace.buffers([*map(Spec.of, inputs), *outputs], has_images)
        self._inputs, self._outputs = buffers[: len(inputs)], buffers[len(inputs) :]
        self._by_type: dict[tuple[torch.dtype, int], list[int]] = {}
        """Tensors that are alike are copied in one launch."""
        for position, tensor in enumerate(inputs):
            self._by_type.setdefault((tensor.dtype, tensor.ndim), []).append(position)

    def by_hand(self, program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The same launches as a replay's. It must come before `record`."""
        return self._through_buffers(inputs, lambda: self._run(program))

    def record(self, program: Program) -> None:
        with _capturing(self._graph, self.workspace):
            self._run(program)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._through_buffers(inputs, self._graph.replay)

    def _through_buffers(self, inputs: Sequence[Tensor], launch: Callable[[], None]) -> list[Tensor]:
        for positions in self._by_type.values():
            torch._foreach_copy_([self._inputs[i] for i in positions], [inputs[i] for i in positions])
        launch()
        return [buffer.clone() for buffer in self._outputs]

    def _run(self, program: Program) -> None:
        for buffer, result in zip(self._outputs, program(self._inputs, self._outputs), strict=True):
            if result is not buffer:
                buffer.copy_(result)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, workspace: Workspace) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this does not synchronise and empty the cache, which is too slow for each block."""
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
    """Its frames hold tensors of the capture, and freeing one after the capture would end the process."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _end(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], workspace: Workspace) -> None:
    """If the driver has invalidated the capture, torch's allocator and random generator stay inside it."""
    try:
        graph.capture_end()
    except RuntimeError:
        _abandoned.append(graph)
        workspace.pool = torch.cuda.graph_pool_handle()
        _stop_allocating(workspace.device.index, pool)
        (sound := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=workspace.device)
        sound.capture_end()  # Ending one capture takes the generator out of both.
        raise


def _stop_allocating(device: int, pool: tuple[int, int]) -> None:
    """Older versions of torch have the second name."""
    functions = vars(torch._C)
    (functions.get("_cuda_endAllocateToPool") or functions["_cuda_endAllocateCurrentStreamToPool"])(device, pool)
