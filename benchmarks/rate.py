"""The two-level kernels' FLOP a clock for each multiprocessor, on SDXL's shapes at 1024x1024 with cond and uncond.

It keeps to 16 multiprocessors and to an RTX card's builds. A GeForce's limit is 1,024, and 512 with fp32 sums.
"""

import itertools
import runpy
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

runpy.run_path(str(Path(__file__).parents[1] / "__main__.py"))["import_clone"]()

import card  # noqa: E402

from onediff_comfy.engines.cuda import race  # noqa: E402
from onediff_comfy.engines.cuda.kernels import launch, two_level  # noqa: E402

_CORES, _CLOCKS = 16, 20_000_000
_TRANSFORMERS = [(8192, 640, 10, 5), (2048, 1280, 60, 6)]
"""Tokens, width, layers and blocks."""
_CONVOLUTIONS = {
    (128, 320): {320: 7, 640: 2, 960: 1},
    (64, 640): {320: 1, 640: 6, 960: 1, 1280: 1, 1920: 1},
    (32, 1280): {640: 1, 1280: 10, 1920: 1, 2560: 2},
}
"""For the picture's side and the output channels, the number of 3x3 layers with each number of input channels."""

Layers = Iterator[tuple[str, int, int, Any]]
"""A name, how often the layer occurs, its operations and its call."""


def draw(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda") / 8


def products() -> Layers:
    for tokens, width, layers, blocks in _TRANSFORMERS:
        x, weight, bias, square = draw(tokens, width), draw(width, width), draw(width), 2 * tokens * width**2
        calls = {
            "Q, K and V": (layers, 3, two_level.two_level_linears, x, *draw(3, width, width)),
            "square": (3 * layers + 2 * blocks, 1, two_level.two_level_linear, x, weight, bias, x),
            "GEGLU": (layers, 8, two_level.two_level_geglu, x, draw(8 * width, width), draw(8 * width)),
            "down": (layers, 4, two_level.two_level_linear, draw(tokens, 4 * width), draw(width, 4 * width), bias, x),
        }
        for name, (count, squares, *call) in calls.items():
            yield f"{width}, {name}", count, squares * square, partial(*call)


def convolutions() -> Layers:
    for (side, outputs), counts in _CONVOLUTIONS.items():
        for inputs, count in counts.items():
            x, weight = draw(2, side, side, inputs).movedim(3, 1), draw(outputs, 3, 3, inputs).movedim(3, 1)
            call = partial(two_level.two_level_convolve, x, weight, 1, 1, draw(outputs), None, None)
            yield f"{side}x{side}, {inputs} to {outputs}", count, 4 * side**2 * weight.numel(), call


def main() -> None:
    card.keep_to(_CORES)
    start, speed_ups = time.perf_counter(), race.speed_ups(torch.device("cuda", 0))
    print(f"The race took {time.perf_counter() - start:.2f} s: {speed_ups}\n\n| Layer | FLOP a clock |\n|---|---|")
    launch.prefers_half_tiles = lambda half, whole: False
    for wide, layers in itertools.product((False, True), (products, convolutions)):
        work = clocks = 0.0
        for name, count, operations, call in layers():
            ms = min(race.milliseconds(partial(call, wide=wide)) for _ in range(5))
            spent = _CORES * _CLOCKS * ms / race.milliseconds(partial(torch.cuda._sleep, _CLOCKS))
            work, clocks = work + count * operations, clocks + count * spent
            print(f"| {name} | {operations / spent:.0f} |")
        print(f"| **All {layers.__name__}, in {'wide' if wide else 'narrow'} tiles** | **{work / clocks:.0f}** |")


if __name__ == "__main__":
    main()
