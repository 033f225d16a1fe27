"""Measures peak tensor memory during a call."""

from contextlib import contextmanager
from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


@contextmanager
def peak_into(peaks):
    """Appends to `peaks` the peak bytes allocated inside the context, on the GPU if there is one."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        peaks.append(torch.cuda.max_memory_allocated() - before)
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        yield
    events = [event for event in seen.profiler.kineto_results.events() if event.name() == "[memory]"]
    peaks.append(max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))))
