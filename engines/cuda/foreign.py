"""Runs other libraries' operations, such as the user's attention backend, inside our CUDA graphs."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...graph.lru import LRU
from ...graph.swap import swapped
from ..base import Operation

_DELAY_CYCLES = 200_000_000

_capturable: LRU[bool | None] = LRU(16, lambda: None)


def adopt(kind: Hashable, operation: Operation, inputs: Sequence[Tensor]) -> Operation | None:
    if not inputs[0].is_cuda:
        return operation
    if _capturable[kind] is None:
        _capturable[kind] = can_be_captured(operation, inputs, torch.cuda.Stream(inputs[0].device))

    @functools.wraps(operation)
    def adopted(*tensors: Tensor) -> list[Tensor]:
        with launching_by_address() if torch.cuda.is_current_stream_capturing() else nullcontext():
            return operation(*tensors)

    return adopted if _capturable[kind] else None


def can_be_captured(operation: Operation, inputs: Sequence[Tensor], stream: torch.cuda.Stream) -> bool:
    """Returns whether `operation` launches only on the current stream and never synchronises with the GPU.

    A failed capture could end the process, so this tests without one. The inputs are written on `stream` after a delay.
    A kernel on another stream reads them too early, and a synchronisation returns only after the delay.
    """
    device = inputs[0].device
    generator = torch.Generator(device).manual_seed(0)
    noise = [x.new_empty(x.shape).normal_(generator=generator) if x.is_floating_point() else x for x in inputs]
    expected = operation(*[x.clone() for x in noise])
    for cycles in (0, _DELAY_CYCLES):  # The first round pays for the stream's own allocations.
        late = [torch.zeros_like(x) for x in noise]
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(cycles)
            delay = stream.record_event()
            torch._foreach_copy_(late, noise)
            found = operation(*late)
            waited = delay.query()
        torch.cuda.synchronize(device)
    return not waited and all(map(torch.equal, found, expected))


def run_on(stream: torch.cuda.Stream, function: Callable[[], Any]) -> None:
    """Runs `function` on `stream` for its side effects, and synchronises the device before and after."""
    torch.cuda.synchronize(stream.device)
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize(stream.device)


def launching_by_address() -> AbstractContextManager[Any]:
    """Returns a context in which Triton's launcher is given addresses in place of tensors.

    The launcher queries the driver about each tensor, which fails for memory allocated during a capture.
    """
    launcher = getattr(sys.modules.get("triton.backends.nvidia.driver"), "CudaLauncher", None)
    if launcher is None:
        return nullcontext()
    launch = launcher.__call__

    def by_address(*args: Any, **kwargs: Any) -> Any:
        return launch(*[arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args], **kwargs)

    return swapped(launcher, "__call__", by_address)
