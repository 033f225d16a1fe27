"""Times sampler steps and building, without making the host wait for the GPU between steps."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...deploy.report import Report
from ...graph.swap import swapped
from .. import memory

_builds = 0
"""How often any model has recorded a block or captured a graph."""


class Instant:
    """A point in time. On a GPU it is a point in the stream, so that taking it makes nothing wait."""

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
    """The steps of one sampling run. The first step may load weights, so by default it is not timed."""

    def __init__(self, device: torch.device, *, with_first: bool = False) -> None:
        self._device, self.count = device, 0
        self._ends = [(Instant(device), _builds)] if with_first else []

    def note_step(self) -> None:
        self.count += 1
        self._ends.append((Instant(self._device), _builds))

    def seconds(self) -> list[float]:
        """The time of each step in which nothing was built. This waits for the GPU."""
        return [end.since(start) for (start, before), (end, after) in itertools.pairwise(self._ends) if before == after]


def note_build() -> None:
    global _builds
    _builds += 1


@contextmanager
def capturing(device: torch.device, nbytes: int) -> Iterator[None]:
    """ComfyUI's layers poll for a cancel, and an exception would abort the capture. The next block polls again."""
    import comfy.model_management as manager

    note_build()
    no_cancel = swapped(manager, "throw_exception_if_processing_interrupted", lambda: None)
    with memory.capturing(device, nbytes), no_cancel:
        yield


@contextmanager
def model_call(report: Report) -> Iterator[None]:
    """A call in which anything is built counts as building from start to end."""
    before, started = _builds, time.perf_counter()
    try:
        yield
    finally:
        if _builds != before:
            report.build_seconds += time.perf_counter() - started
