"""Imitates a slow host, and finds where the GPU waits for the host."""

import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_SHORTEST_WAIT_US = 50


@contextmanager
def slowed() -> Iterator[float]:
    """This thread shares one core with a busy process, on Linux. It gives the share of its speed that is left."""
    cores, before = os.sched_getaffinity(0), _loop_seconds()
    os.sched_setaffinity(0, {max(cores)})
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield before / _loop_seconds()
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, cores)


def _loop_seconds() -> float:
    started = time.perf_counter()
    sum(number * number for number in range(3_000_000))
    return time.perf_counter() - started


def waits(kernels: Iterable[tuple[float, float, str]]) -> dict[str, tuple[float, int]]:
    """Milliseconds and counts of the gaps between kernels, which are given by start and end in µs, and by name."""
    lengths, counts = dict[str, float](), Counter[str]()
    busy_until, previous = float("inf"), ""
    for start, end, name in sorted(kernels):
        if start - busy_until >= _SHORTEST_WAIT_US:
            place = f"{previous[:60]} -> {name[:60]}"
            lengths[place] = lengths.get(place, 0) + (start - busy_until) / 1000
            counts[place] += 1
        busy_until, previous = max(busy_until, end) if previous else end, name
    return {place: (lengths[place], counts[place]) for place in sorted(lengths, key=lambda place: -lengths[place])}
