"""Benchmarks our kernels against the library's on a sample of one shape class, dtype conversions included."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.fallback import is_out_of_memory
from ...graph.tree import tensors_in
from .eager import attention_backends
from .fused import Unfit
from .kernels import KERNELS
from .tunables import LIBRARY, ShapeClass

log = logging.getLogger("onediff_comfy")

TORCH = "torch"
Timings = dict[str, float]
"""Maps each candidate to its time in milliseconds. The library's time is under `TORCH`."""

_ROUNDS, _TOLERANCE = 3, 1e-2
_HEAD_STARTS = (1_000_000, 4_000_000, 16_000_000, 64_000_000)
"""GPU clock cycles of delay before a timed call. The shortest that outlasts the CPU's launches is used."""


@torch.inference_mode()
def time_candidates(shape: ShapeClass, device: torch.device) -> Timings:
    """Times each candidate, except those that cannot run on this GPU or disagree with the library."""
    generator = torch.Generator(device).manual_seed(0)  # The global one belongs to the sampler.

    def draw(*sizes: int) -> Tensor:
        return torch.empty(sizes, device=device, dtype=shape.dtype).normal_(0, 0.25, generator=generator)

    with attention_backends(device):  # torch's first call of attention overrides the order that is asked for.
        F.scaled_dot_product_attention(*draw(3, 1, 1, 1, 8).float())
    operation, args = shape.tunable.operation, shape.tunable.sample(draw, *shape.sizes)
    with attention_backends(device):
        calls = {TORCH: partial(LIBRARY[operation], *args)}
        wanted = tensors_in(calls[TORCH]())
        for name, settings in shape.tunable.candidates.items():
            if _agrees(call := partial(KERNELS[operation], *args, **settings), wanted, f"{shape} with {name}"):
                calls[name] = call
        rounds = [{name: milliseconds(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in calls}


def _agrees(call: Callable[[], Any], wanted: list[Tensor], label: str) -> bool:
    length = partial(torch.linalg.vector_norm, dtype=torch.float32)
    try:
        pairs = zip(tensors_in(call()), wanted, strict=True)
        if all(length(ours.sub_(theirs)) <= _TOLERANCE * length(theirs) for ours, theirs in pairs):
            return True
        log.warning("Our kernel for %s disagrees with torch, so it is not used", label)
    except Unfit:
        pass
    except Exception as error:  # The driver refuses the build.
        if is_out_of_memory(error):
            raise
        log.warning("Our kernel for %s fails, so it is not used", label, exc_info=True)
    return False


def milliseconds(call: Callable[[], Any]) -> float:
    """Returns the GPU time of `call`. All its kernels are queued before the first starts, so a slow CPU adds none."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for cycles in _HEAD_STARTS:
        torch.cuda._sleep(cycles)
        start.record()
        call()
        end.record()
        was_queued_in_time = not start.query()
        end.synchronize()
        if was_queued_in_time:
            break
    return start.elapsed_time(end)
