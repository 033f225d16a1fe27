"""Imitates an RTX card and a slow host, and measures the card's rate, its memory and its waits."""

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
_SHORTEST_WAIT_US = 50
_GRAPH_MEMORY_RESERVED = 2
_TOKENS, _PRODUCTS = 2048, [(1280, 3840), (1280, 1280), (1280, 1280), (1280, 1280), (1280, 10240), (5120, 1280)]
"""Those of one of SDXL's 60 deepest transformer layers, at 1024x1024 with cond and uncond."""


def keep_to(cores: int) -> None:
    """Keeps this process to a few multiprocessors, and the pack to the builds that an RTX 40 would launch.

    A CUDA green context belongs to the process and changes nothing on the device. A graph runs in the context of the
    stream that captured it, so one from torch's own pool of streams would escape the slice.
    """
    import torch
    from cuda.bindings import driver

    from onediff_comfy.engines.cuda import workspace
    from onediff_comfy.engines.cuda.kernels import launch
    from onediff_comfy.host import pace

    torch.zeros(1, device="cuda")
    device = _checked(driver.cuDeviceGet(torch.cuda.current_device()))
    every = _checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups = _checked(driver.cuDevSmResourceSplitByCount(1, every, 0, cores))
    description = _checked(driver.cuDevResourceGenerateDesc(groups[:1], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = _checked(driver.cuGreenCtxCreate(description, device, flags))
    _checked(driver.cuCtxSetCurrent(_checked(driver.cuCtxFromGreenCtx(green))))
    stream = torch.cuda.ExternalStream(int(_checked(driver.cuStreamCreate(1))))
    workspace._capture_stream, launch.card = lambda device: stream, lambda: launch.Card(_RTX_40, cores)
    pace.effective_sms = lambda device: cores


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the driver refuses the slice: {result[0]}")
    return result[1] if result[1:] else None


def _tflops(launch: Callable[[], Any], operations: int, rounds: int) -> float:
    import torch

    launch()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(rounds):
        launch()
    torch.cuda.synchronize()
    return rounds * operations / (time.perf_counter() - start) / 1e12


def _rates(shapes: list[tuple[int, int]], rounds: int) -> tuple[float, float]:
    """Those of fp16 products with these weights, by hand and in one of our captures."""
    import torch

    from onediff_comfy.engines.cuda.capture import Capture
    from onediff_comfy.engines.cuda.workspace import Workspace

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float16, device="cuda")

    def multiply(*_: Any) -> list[torch.Tensor]:
        for x, weight in products:
            torch.nn.functional.linear(x, weight)
        return []

    products = [(draw(_TOKENS, depth), draw(width, depth)) for depth, width in shapes]
    operations, capture = (
        sum(2 * _TOKENS * a * b for a, b in shapes),
        Capture([], [], Workspace(draw(1).device), has_images=False),
    )
    by_hand = _tflops(lambda: capture.run_eagerly(multiply, []), operations, 20)
    capture.record(multiply)
    return by_hand, _tflops(lambda: capture([]), operations, rounds)


def check_that_graphs_stay_inside() -> float:
    """Gives the TFLOP/s of a large product. Nothing else may run on the card meanwhile."""
    by_hand, replayed = _rates([(4096, 8192)], 20)
    if replayed > 1.25 * by_hand:
        raise RuntimeError(f"a graph leaves the slice: {replayed:.0f} TFLOP/s against {by_hand:.0f} by hand")
    return replayed


def sustained_tflops() -> float:
    """On SDXL's own products, for long enough to reach the card's power limit, on more weights than its cache holds."""
    return _rates(_PRODUCTS * 10, 200)[1]


def forget_peak() -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak() -> float:
    """In GiB. Under cudaMallocAsync, torch does not count what the driver reserves for graphs."""
    import torch

    if not torch.cuda.is_available():
        return 0.0
    graphs = ctypes.c_uint64()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetGraphMemAttribute(0, _GRAPH_MEMORY_RESERVED, ctypes.byref(graphs))
    return (torch.cuda.max_memory_reserved() + graphs.value) / 2**30


@contextlib.contextmanager
def slowed_host() -> Iterator[None]:
    """This thread shares one core with a busy process, on Linux."""
    os.sched_setaffinity(0, {max(cores := os.sched_getaffinity(0))})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            yield
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)


def timeline(run: Callable[[], Any]) -> dict[str, Any]:
    """The milliseconds of each kernel, with its count, and of the GPU's waits between two kernels."""
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
    kernels = sorted(trace.key_averages(), key=lambda event: -event.self_device_time_total)
    spans = [(e.time_range.start, e.time_range.end, e.name) for e in trace.events() if e.device_type == DeviceType.CUDA]
    waits, busy_until, previous = Counter[str](), float("inf"), ""
    for start, end, name in sorted(spans):
        if start - busy_until >= _SHORTEST_WAIT_US:
            waits[f"{previous[:60]} -> {name[:60]}"] += (start - busy_until) / 1000
        busy_until, previous = max(busy_until, end) if previous else end, name
    times = {event.key: (event.self_device_time_total / 1000, event.count) for event in kernels[:50]}
    return {"kernels": times, "waits": dict(waits.most_common(50))}
