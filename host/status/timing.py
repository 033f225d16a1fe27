"""Times sampler steps and graph building, without synchronising the CPU with the GPU between steps."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...deploy.report import Report
from ...graph.swap import swapped
from ..vram import budget

_builds = 0
"""The number of block recordings and CUDA graph captures so far, over all models."""


class Instant:
    """A timestamp. On a GPU it is a CUDA event, so taking it does not synchronise."""

    def __init__(self, device: torch.device) -> None:
        self._clock = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def since(self, start: "Instant") -> float:
        if self._event is None or start._event is None:
            return self._clock - start._clock
        self._event.synchronize()
        return float(start._event.elapsed_time(self._event)) / 1000


class Steps:
    """Times the steps of one sampling run. By default it skips the first step, which may load weights."""

    def __init__(self, device: torch.device, *, with_first: bool = False) -> None:
        self._device, self.count = device, 0
        self._ends = [(Instant(device), _builds)] if with_first else []

    def note_step(self) -> None:
        self.count += 1
        self._ends.append((Instant(self._device), _builds))

    def seconds(self) -> list[float]:
        """Returns the time of each step in which nothing was built. This synchronises with the GPU."""
        return [end.since(start) for (start, before), (end, after) in itertools.pairwise(self._ends) if before == after]


def note_build() -> None:
    global _builds
    _builds += 1


@contextmanager
def capturing(device: torch.device, nbytes: int) -> Iterator[None]:
    """Defers cancellation and eviction during a CUDA graph capture.

    ComfyUI's layers poll for a cancel, and the exception would abort the capture. The next block polls again.
    """
    import comfy.model_management as manager

    note_build()
    no_cancel = swapped(manager, "throw_exception_if_processing_interrupted", lambda: None)
    with budget.capturing(device, nbytes), no_cancel:
        yield


@contextmanager
def model_call(report: Report) -> Iterator[None]:
    """Adds the whole duration of a model call to `report.build_seconds` if the call recorded or captured anything."""
    before, started = _builds, time.perf_counter()
    try:
        yield
    finally:
        if _builds != before:
            report.build_seconds += time.perf_counter() - started
