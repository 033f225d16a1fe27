"""Imitates an RTX card: this process keeps to a few multiprocessors, so that the GPU is the limit and not the host.

It uses a CUDA green context, which belongs to the process and changes nothing on the device. A graph runs in the
context of the stream that captured it, so one from torch's own pool of streams would escape the slice.
"""

import time
from collections.abc import Callable
from typing import Any

_RTX_40 = 89


def keep_to(cores: int) -> None:
    """The pack then launches the builds that an RTX 40 would, and none of the Hopper's own kernels."""
    import torch
    from cuda.bindings import driver

    from onediff_comfy.engines.cuda import workspace
    from onediff_comfy.engines.cuda.kernels import launch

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


def check_that_graphs_stay_inside() -> float:
    """Gives the TFLOP/s of a large fp16 product in one of our captures. Nothing else may run on the card meanwhile."""
    by_hand, replayed = _rates()
    if replayed > 1.25 * by_hand:
        raise RuntimeError(f"a graph leaves the slice: {replayed:.0f} TFLOP/s against {by_hand:.0f} by hand")
    return replayed


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the driver refuses the slice: {result[0]}")
    return result[1] if result[1:] else None


def _rates() -> tuple[float, float]:
    import torch

    from onediff_comfy.engines.cuda.capture import Capture
    from onediff_comfy.engines.cuda.workspace import Workspace
    from onediff_comfy.graph.spec import Spec

    x = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
    capture = Capture([x], [Spec.of(x)], Workspace(x.device), has_images=False)

    def multiply(inputs: Any, buffers: Any) -> list[torch.Tensor]:
        return [inputs[0] @ inputs[0]]

    def rate(launch: Callable[[], Any]) -> float:
        launch()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            launch()
        torch.cuda.synchronize()
        return 20 * 2 * len(x) ** 3 / (time.perf_counter() - start) / 1e12

    by_hand = rate(lambda: capture.by_hand(multiply, [x]))
    capture.record(multiply)
    return by_hand, rate(lambda: capture([x]))
