"""Prints the throughput of our RTX kernels and of torch's, in FLOPs per cycle per SM, including dtype conversions.

It runs an RTX card's kernel variants on 16 SMs. A GeForce peaks at 1,024, or at 512 with fp32 accumulation.
"""

import runpy
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

runpy.run_path(str(Path(__file__).parents[1] / "__main__.py"))["import_clone"]()

import card  # noqa: E402

from onediff_comfy.engines.cuda import autotune, fused, tunables  # noqa: E402
from onediff_comfy.engines.cuda.eager import attention_backends  # noqa: E402
from onediff_comfy.engines.cuda.kernels import KERNELS  # noqa: E402
from onediff_comfy.engines.cuda.support import require_kernels  # noqa: E402

_SMS, _SLEEP_CYCLES = 16, 20_000_000
_SDXL_TRANSFORMERS = [(8192, 640, 10, 5), (2048, 1280, 60, 6)]
"""For each of SDXL's levels with attention: tokens, hidden size, transformer layers and transformer blocks."""
_SDXL_CONVOLUTIONS = {
    (128, 320): {320: 7, 640: 2, 960: 1},
    (64, 640): {320: 1, 640: 6, 960: 1, 1280: 1, 1920: 1},
    (32, 1280): {640: 1, 1280: 10, 1920: 1, 2560: 2},
}
"""The number of 3x3 convolutions in SDXL's UNet, as {(image side, output channels): {input channels: count}}."""
_VAE_CONVOLUTIONS = {
    (128, 512): {512: 10},
    (256, 512): {512: 6},
    (512, 256): {512: 1, 256: 5},
    (1024, 128): {256: 1, 128: 5},
}

Layers = Iterator[tuple[int, int, Any, tuple[Any, ...]]]
"""For each distinct layer: its count in the model, its FLOPs, its fused op and that op's arguments."""


def draw(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda") / 8


fp16, bf16 = partial(draw, torch.float16), partial(draw, torch.bfloat16)


def sdxl_gemms() -> Layers:
    for tokens, width, layers, blocks in _SDXL_TRANSFORMERS:
        x, bias, square = fp16(tokens, width), fp16(width), 2 * tokens * width**2
        yield layers, 3 * square, fused.two_level_linears, (x, *fp16(3, width, width))
        yield 3 * layers + 2 * blocks, square, fused.two_level_linear, (x, fp16(width, width), bias, x)
        yield layers, 8 * square, fused.two_level_geglu, (x, fp16(8 * width, width), fp16(8 * width))
        yield layers, 4 * square, fused.two_level_linear, (fp16(tokens, 4 * width), fp16(width, 4 * width), bias, x)


def gemms(m: int, *layers: tuple[int, int, int]) -> Layers:
    for count, n, k in layers:
        args = bf16(m, k), bf16(n, k), bf16(n), None
        yield count, 2 * m * n * k, fused.two_level_linear, args


def convolutions(draw: Any, batch: int, layers: dict[tuple[int, int], dict[int, int]]) -> Layers:
    for (side, outputs), counts in layers.items():
        for inputs, count in counts.items():
            x, weight = draw(batch, side, side, inputs).movedim(3, 1), draw(outputs, 3, 3, inputs).movedim(3, 1)
            args = x, weight, 1, 1, draw(outputs), None, None
            yield count, 2 * batch * side**2 * weight.numel(), fused.two_level_convolve, args


def wan_vae_convolutions() -> Layers:
    for channels, height, width in ((384, 120, 208), (192, 240, 416), (96, 480, 832)):
        parts = [bf16(1, frames, height, width, channels).movedim(4, 1) for frames in (2, 4)]
        weight = bf16(channels, channels, 3, 3, 3)
        args = 0, parts, weight, (1, 1, 1), (0, 1, 1), (1, 1, 1), 1
        yield 6, 8 * height * width * weight.numel(), fused.two_level_convolve_frames, args


def attention(draw: Any, head_dim: int, tokens: int, heads: int) -> Layers:
    q, k, v = (8 * draw(1, tokens, heads, head_dim).transpose(1, 2) for _ in range(3))
    yield 1, 4 * heads * head_dim * tokens**2, fused.attention, (q, k, v, None)


WORKLOADS = {
    "SDXL's GEMMs, fp16": sdxl_gemms(),
    "SDXL's convolutions, fp16": convolutions(fp16, 2, _SDXL_CONVOLUTIONS),
    "Flux's GEMMs": gemms(
        4608, (1, 9216, 3072), (1, 3072, 3072), (1, 12288, 3072), (1, 3072, 12288), (2, 21504, 3072), (2, 3072, 15360)
    ),
    "Wan 14B's GEMMs": gemms(32760, (6, 5120, 5120), (1, 13824, 5120), (1, 5120, 13824)),
    "Wan 1.3B's GEMMs": gemms(14040, (6, 1536, 1536), (1, 8960, 1536), (1, 1536, 8960)),
    "The SDXL VAE's convolutions": convolutions(bf16, 1, _VAE_CONVOLUTIONS),
    "The Wan VAE's convolutions": wan_vae_convolutions(),
    "Attention, heads of 64, 1,024 tokens, fp16": attention(fp16, 64, 1024, 40),
    **{
        f"Attention, heads of {width}, {tokens:,} tokens": attention(bf16, width, tokens, heads)
        for width in (64, 128)
        for tokens, heads in ((4096, 24), (14040, 12), (32768, 4))
    },
    "Attention, heads of 256, 4,096 tokens": attention(bf16, 256, 4096, 12),
}


def rates(layers: Layers) -> dict[str, float]:
    cycles_per_ms = (
        _SMS * _SLEEP_CYCLES / min(autotune.milliseconds(partial(torch.cuda._sleep, _SLEEP_CYCLES)) for _ in range(2))
    )
    total_flops, times = 0, dict[str, float]()
    for count, flops, operation, args in layers:
        candidates = tunables.CLASSES[operation](*args).tunable.candidates
        calls = {name: partial(KERNELS[operation], *args, **settings) for name, settings in candidates.items()}
        calls.pop("Hopper's kernel", None)
        for name, call in (calls | {"torch": partial(tunables.LIBRARY[operation], *args)}).items():
            times[name] = times.get(name, 0) + count * min(autotune.milliseconds(call) for _ in range(3))
        total_flops += count * flops
    return {name: total_flops / (ms * cycles_per_ms) for name, ms in times.items()}


def main() -> None:
    card.keep_to(_SMS)
    require_kernels(device := torch.device("cuda", 0))
    for shape in tunables.TYPICAL:
        start, timings = time.perf_counter(), autotune.time_candidates(shape, device)
        print(f"Autotuning {shape} took {time.perf_counter() - start:.3f} s: {timings}")
    with attention_backends(device):
        for name, layers in WORKLOADS.items():
            print(f"{name}: {', '.join(f'{kernel} {rate:,.0f}' for kernel, rate in rates(layers).items())}", flush=True)


if __name__ == "__main__":
    main()
