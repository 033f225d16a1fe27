"""One CUDA graph, with the copies in and out that make it safe to share its memory with all the others."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from ...graph.spec import Spec
from .workspace import Workspace

Program = Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
"""It takes the inputs, and buffers that it may use for its outputs."""


class Capture:
    def __init__(
        self,
        program: Program,
        inputs: Sequence[Tensor],
        outputs: Sequence[Spec],
        workspace: Workspace,
        around: AbstractContextManager[Any],
        *,
        has_images: bool,
    ) -> None:
        """With `has_images`, a tensor with four axes is taken for an image.

        An exception inside a capture can abort the process, so the program must have run at these sizes before.
        """
        self._workspace = workspace
        buffers = workspace.buffers([*map(Spec.of, inputs), *outputs], has_images)
        self._inputs, self._outputs = buffers[: len(inputs)], buffers[len(inputs) :]
        self._by_type: dict[tuple[torch.dtype, int], list[int]] = {}
        """Tensors that are alike are copied in one launch."""
        for position, tensor in enumerate(inputs):
            self._by_type.setdefault((tensor.dtype, tensor.ndim), []).append(position)

        def run() -> None:
            for buffer, result in zip(self._outputs, program(self._inputs, self._outputs), strict=True):
                if result is not buffer:
                    buffer.copy_(result)

        self._graph = torch.cuda.CUDAGraph()
        with around, _capturing(self._graph, workspace):
            run()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for positions in self._by_type.values():
            torch._foreach_copy_([self._inputs[i] for i in positions], [inputs[i] for i in positions])
        self._graph.replay()
        return [buffer.clone() for buffer in self._outputs]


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
            graph.capture_begin(workspace.pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                torch._C._cuda_clearCublasWorkspaces()
                graph.capture_end()
    finally:
        if collecting:
            gc.enable()
