"""Emulates an RTX card and a slow CPU, and measures the GPU's throughput, peak memory and idle time."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

_RTX_40 = 89
_SHORTEST_GAP_US = 50
_GRAPH_MEMORY_RESERVED = 2
_TOKENS, _GEMMS = 2048, [(1280, 3840), (1280, 1280), (1280, 1280), (1280, 1280), (1280, 10240), (5120, 1280)]
"""M, and each GEMM's (K, N), in one of SDXL's 60 deepest transformer layers, at 1024x1024 with cond and uncond."""


def keep_to(sms: int) -> None:
    """Restricts this process to a slice of `sms` SMs, and the pack to the kernel variants for an RTX 40.

    A CUDA green context belongs to the process and changes nothing on the device. A graph runs in the context of the
    stream that captured it, so a graph captured on one of torch's pooled streams would escape the slice.
    """
    import torch
    from cuda.bindings import driver

    from onediff_comfy.engines.cuda import workspace
    from onediff_comfy.engines.cuda.kernels import launch
    from onediff_comfy.host import pace

    torch.zeros(1, device="cuda")
    device = _checked(driver.cuDeviceGet(torch.cuda.current_device()))
    every = _checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups = _checked(driver.cuDevSmResourceSplitByCount(1, every, 0, sms))
    description = _checked(driver.cuDevResourceGenerateDesc(groups[:1], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = _checked(driver.cuGreenCtxCreate(description, device, flags))
    _checked(driver.cuCtxSetCurrent(_checked(driver.cuCtxFromGreenCtx(green))))
    stream = torch.cuda.ExternalStream(int(_checked(driver.cuStreamCreate(1))))
    workspace._capture_stream, launch.card = lambda device: stream, lambda: launch.Card(_RTX_40, sms)
    pace.effective_sms = lambda device: sms


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the driver refuses the slice: {result[0]}")
    return result[1] if result[1:] else None


def _tflops(launch: Callable[[], Any], flops: int, rounds: int) -> float:
    import torch

    launch()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(rounds):
        launch()
    torch.cuda.synchronize()
    return rounds * flops / (time.perf_counter() - start) / 1e12


def _rates(shapes: list[tuple[int, int]], rounds: int) -> tuple[float, float]:
    """Returns the TFLOP/s of fp16 GEMMs with these (K, N) shapes: launched eagerly, and replayed as a CUDA graph."""
    import torch

    from onediff_comfy.engines.cuda.capture import Capture
    from onediff_comfy.engines.cuda.workspace import Workspace

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float16, device="cuda")

    def multiply(*_: Any) -> list[torch.Tensor]:
        for x, weight in gemms:
            torch.nn.functional.linear(x, weight)
        return []

    gemms = [(draw(_TOKENS, k), draw(n, k)) for k, n in shapes]
    flops = sum(2 * _TOKENS * k * n for k, n in shapes)
    capture = Capture([], [], Workspace(draw(1).device), has_images=False)
    eager = _tflops(multiply, flops, 20)
    capture.record(multiply)
    return eager, _tflops(lambda: capture([]), flops, rounds)


def check_that_graphs_stay_inside() -> float:
    """Returns the TFLOP/s of a large GEMM, and raises if a CUDA graph escapes the slice. It needs an idle GPU."""
    eager, replayed = _rates([(4096, 8192)], 20)
    if replayed > 1.25 * eager:
        raise RuntimeError(f"a graph leaves the slice: {replayed:.0f} TFLOP/s against {eager:.0f} launched eagerly")
    return replayed


def sustained_tflops() -> float:
    """Returns the TFLOP/s of SDXL's GEMMs, run long enough to hit the power limit, on weights that overflow L2."""
    return _rates(_GEMMS * 10, 200)[1]


def reset_peak() -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak() -> float:
    """Returns the peak VRAM in GiB. It adds the driver's graph memory, which torch misses under cudaMallocAsync."""
    import torch

    if not torch.cuda.is_available():
        return 0.0
    graphs = ctypes.c_uint64()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetGraphMemAttribute(0, _GRAPH_MEMORY_RESERVED, ctypes.byref(graphs))
    return (torch.cuda.max_memory_reserved() + graphs.value) / 2**30


@contextlib.contextmanager
def slowed_cpu() -> Iterator[None]:
    """Slows this thread down by making it share one CPU core with a busy process. Linux only."""
    os.sched_setaffinity(0, {max(cpus := os.sched_getaffinity(0))})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            yield
        finally:
            rival.kill()
            os.sched_setaffinity(0, cpus)


def timeline(run: Callable[[], Any]) -> dict[str, Any]:
    """Profiles `run`. Returns each kernel's milliseconds and launch count, and the GPU's idle time between kernels."""
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
    kernels = sorted(trace.key_averages(), key=lambda event: -event.self_device_time_total)
    spans = [(e.time_range.start, e.time_range.end, e.name) for e in trace.events() if e.device_type == DeviceType.CUDA]
    waits, busy_until, previous = Counter[str](), float("inf"), ""
    for start, end, name in sorted(spans):
        if start - busy_until >= _SHORTEST_GAP_US:
            waits[f"{previous[:60]} -> {name[:60]}"] += (start - busy_until) / 1000
        busy_until, previous = max(busy_until, end) if previous else end, name
    times = {event.key: (event.self_device_time_total / 1000, event.count) for event in kernels[:50]}
    return {"kernels": times, "waits": dict(waits.most_common(50))}
