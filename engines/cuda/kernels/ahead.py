"""Compiles the kernels that SDXL needs side by side, without launching anything."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
import triton

from ..fused import Unfit
from . import add_bias, grouped_linear, linear_geglu, norm_groups, norm_rows, short_attention, upsample
from .launch import compile_only, hopper_cores

_THREADS = 4


def compile_common(dtype: torch.dtype, transformers: bool) -> None:
    launches: list[Callable[[], Any]] = []
    token = compile_only.set(launches)
    try:
        with suppress(Unfit):
            _call_kernels(dtype, transformers)
    finally:
        compile_only.reset(token)
    first, *rest = launches
    _compile(first)  # Triton fingerprints itself on first use, and every thread would do that at once.
    with ThreadPoolExecutor(
        _THREADS, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),)
    ) as pool:
        list(pool.map(_compile, reversed(rest)))


def _compile(warm_up: Callable[[], Any]) -> None:
    compiled = warm_up()
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)  # Leaves its C stub in the disk cache.


def _call_kernels(dtype: torch.dtype, transformers: bool) -> None:
    """Only types and divisibility by 16 matter, so the tensors are small and on the CPU."""

    def blank(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype)

    image, channels = blank(1, 2, 2, 64).permute(0, 3, 1, 2), blank(64)
    add_bias.add_bias(image, channels, None, None)
    upsample.upsample(image, None)
    norm_groups.norm_groups(image, None, None, 32, channels, channels, 1e-5, True)
    if transformers:
        for width in (640, 1280):
            norm_rows.norm_rows(blank(2, width), None, blank(width), blank(width), 1e-5)
        heads = blank(2, 2, 2, 64).transpose(1, 2)
        short_attention.short_attention(heads, heads, heads, 1.0)
        grouped_linear.grouped_linear(blank(2, 64), torch.empty(1, dtype=torch.int64), blank(64, 64))
        for rows in (2, 128 * hopper_cores()) if hopper_cores() else ():  # Half tiles, and whole ones.
            linear_geglu.linear_geglu(blank(rows, 64), blank(256, 64), blank(256))
