"""One row of the speed benchmark: a ComfyUI of its own, in a process of its own. Nothing here imports torch early."""

import contextlib
import ctypes
import gc
import os
import runpy
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import waiting
from workloads import LORA, WORKS, checkpoint_name, prompt

runpy.run_path(str(Path(__file__).parents[1] / "__main__.py"))["import_clone"]()

_ROW_FLAGS = {"peer": ["--disable-cuda-malloc", "--highvram"], "fp32": ["--force-fp32"]}
_GRAPH_MEMORY_RESERVED = 2
_TOKENS, _PRODUCTS = 2048, [(1280, 3840), (1280, 1280), (1280, 1280), (1280, 1280), (1280, 10240), (5120, 1280)]
"""Those of one of SDXL's 60 deepest transformer layers, at 1024x1024 with cond and uncond."""

_state: dict[str, Any] = {}


def start(row: str, size: str, flags: Sequence[str], environment: dict[str, str]) -> Any:
    os.environ.update(environment, TQDM_DISABLE="1")
    from onediff_comfy.runner.headless import Headless

    comfyui = Headless(flags=[*flags, *_ROW_FLAGS.get(row, [])])
    _state.update(comfyui=comfyui, row=row, size=size)

    import extra_nodes
    import torch

    comfyui.add_nodes(extra_nodes.NODES)
    if row == "peer":
        import peer

        comfyui.add_nodes(peer.NODES)
    elif row == "fp32":
        torch.backends.cudnn.allow_tf32 = False
    return comfyui


def _prompt(name: str) -> dict[str, Any]:
    return prompt(WORKS[name], _state["row"], _state["size"])


def prepare(names: Sequence[str]) -> None:
    """Writes the files that the works need, and runs the first one's loaders."""
    from onediff_comfy.runner.bench.lora import write_lora

    comfyui = _state["comfyui"]
    files = {name: comfyui.stand_in(checkpoint_name(WORKS[name], _state["size"])) for name in names}
    if "lora" in files:
        write_lora(files["lora"], comfyui.models / "loras" / LORA)
    loaders = {key: node for key, node in _prompt(names[0]).items() if key in ("checkpoint", "net", "cat", "dog")}
    comfyui.run(loaders | {f"see {key}": {"class_type": "Discard", "inputs": {"value": [key, 0]}} for key in loaders})


def first_image(name: str) -> float:
    import torch

    seconds = _state["comfyui"].run(_prompt(name)).seconds
    torch.cuda.empty_cache()  # The other rows share the card.
    return seconds


def measure(name: str, first_call: Path) -> dict[str, Any]:
    """A first run, which includes every wait, and two warm ones."""
    import extra_nodes
    import torch

    comfyui, on_gpu = _state["comfyui"], torch.cuda.is_available()

    def forget_earlier_peaks(node: str) -> None:
        if on_gpu and node == "sampler":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    gc.collect()
    first = comfyui.run(_prompt(name), resample=True, on_node=forget_earlier_peaks)
    first_peak = peak()
    forget_earlier_peaks("sampler")
    extra_nodes.first_calls.clear()
    warm = [comfyui.run(_prompt(name), resample=True) for _ in range(2)]
    torch.save(extra_nodes.first_calls[0].float().cpu(), first_call)
    steps = [1000 * seconds for run in warm for seconds in run.step_seconds["sampler"][1:]]
    low, median, high = statistics.quantiles(steps, n=4)
    return {
        "step_ms": median,
        "spread_ms": high - low,
        "sampler_s": min(run.node_seconds["sampler"] for run in warm),
        "decode_ms": 1000 * min(run.node_seconds["decode"] for run in warm),
        "first_s": first.seconds,
        "warm_s": statistics.mean(run.seconds for run in warm),
        "first_nodes_s": first.node_seconds,
        "peak_gib": first_peak,
        "warm_peak_gib": peak(),
        "repeatable": torch.equal(*(run.latents[0] for run in warm)),
        "first_repeats": torch.equal(first.latents[0], warm[0].latents[0]),
        "finite": bool(first.output("decode").isfinite().all()),
        "joined": [report.joined for report in warm[-1].reports],
        "status": [report.line() for report in first.reports],
    }


def measure_on_a_slow_host(name: str) -> dict[str, float]:
    with waiting.slowed() as speed:
        steps = _state["comfyui"].run(_prompt(name), resample=True).step_seconds["sampler"][1:]
    return {"slow_step_ms": 1000 * statistics.median(steps), "slow_host_speed": speed}


def reference(name: str, first_call: Path) -> float:
    """Saves the first model call of one step, and gives that step's floating-point operations."""
    import extra_nodes
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    nodes = _prompt(name)
    nodes["sampler"]["inputs"]["steps"] = 1
    nodes["end"]["inputs"]["value"] = ["sampler", 0]
    _state["comfyui"].run(nodes)
    extra_nodes.first_calls.clear()
    with FlopCounterMode(display=False) as counter:
        _state["comfyui"].run(nodes, resample=True)
    torch.save(extra_nodes.first_calls[0].cpu(), first_call)
    torch.cuda.empty_cache()  # The other rows share the card.
    return counter.get_total_flops()


def error(found: Path, exact: Path) -> float:
    import torch

    from onediff_comfy.runner.compare import relative_error

    return relative_error(torch.load(found), torch.load(exact))


def machine() -> dict[str, Any]:
    import torch

    facts = {"comfyui": _state["comfyui"].version, "torch": torch.__version__, "card": "CPU"}
    if torch.cuda.is_available():
        facts |= {"card": torch.cuda.get_device_name(), "allocator": torch.cuda.get_allocator_backend()}
    return facts


def sustained_tflops(layers: int = 10, rounds: int = 200) -> float:
    """On SDXL's own products, for long enough to reach the card's power limit, on more weights than its cache holds."""
    import torch

    if not torch.cuda.is_available():
        return float("nan")

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.float16, device="cuda")

    products = [(draw(_TOKENS, depth), draw(width, depth)) for depth, width in _PRODUCTS * layers]

    def multiply() -> None:
        for x, weight in products:
            torch.nn.functional.linear(x, weight)

    multiply()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multiply()
        torch._C._cuda_clearCublasWorkspaces()  # Its scratch memory belongs to this graph.
    started = time.perf_counter()
    for _ in range(rounds):
        graph.replay()
    torch.cuda.synchronize()
    operations = rounds * sum(2 * _TOKENS * weight.numel() for _, weight in products)
    return operations / (time.perf_counter() - started) / 1e12


def profile(name: str) -> dict[str, Any]:
    """Over a warm run, its decode included."""
    return timeline(lambda: _state["comfyui"].run(_prompt(name), resample=True))


def timeline(run: Callable[[], Any]) -> dict[str, Any]:
    """Milliseconds and counts of each kernel, and of the GPU's waits."""
    from torch.autograd import DeviceType
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
    kernels = sorted(trace.key_averages(), key=lambda event: -event.self_device_time_total)
    on_gpu = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
    return {
        "kernels": {event.key: (event.self_device_time_total / 1000, event.count) for event in kernels[:50]},
        "waits": waiting.waits((event.time_range.start, event.time_range.end, event.name) for event in on_gpu),
    }


def peak() -> float:
    import torch

    return (torch.cuda.max_memory_reserved() + _graph_memory()) / 2**30 if torch.cuda.is_available() else 0.0


def _graph_memory() -> int:
    """Under cudaMallocAsync, torch does not count what the driver reserves for graphs."""
    reserved = ctypes.c_uint64()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDeviceGetGraphMemAttribute(0, _GRAPH_MEMORY_RESERVED, ctypes.byref(reserved))
    return reserved.value
