"""Compiles the kernels that a model is likely to need side by side, without launching anything.

A kernel that fails here is skipped: it fails again when it is needed, and is reported then.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import triton

from ...base import Network
from .. import fused
from . import KERNELS, launch

_THREADS = 4


def compile_common(dtype: torch.dtype, network: Network) -> None:
    launches: list[Callable[[], Any]] = []
    token = launch.compile_only.set(launches)
    for plain, *args in _calls(partial(_blank, dtype), network):
        with suppress(Exception):
            KERNELS[plain](*args)
    launch.compile_only.reset(token)
    for first in launches[:1]:  # Triton fingerprints itself on first use, and every thread would do that at once.
        _compile(first)
    with ThreadPoolExecutor(
        _THREADS, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),)
    ) as pool:
        list(pool.map(_compile, reversed(launches[1:])))


def _compile(warm_up: Callable[[], Any]) -> None:
    """Making the launcher leaves its C stub in the disk cache."""
    with suppress(Exception):
        compiled = warm_up()
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def _blank(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Only types and divisibility by 16 matter, so the tensors are small and on the CPU."""
    return torch.empty(shape, dtype=dtype)


def _transformer_calls(blank: Callable[..., torch.Tensor]) -> Iterator[tuple[Any, ...]]:
    """Those of Flux and Qwen-Image. The other families share a few."""
    tokens, vector, heads = blank(1, 2, 3072), blank(1, 1, 3072), blank(1, 512, 2, 128).transpose(1, 2)
    update, modulation = fused.Update(tokens, vector), fused.Modulation(True, None, 1e-6, 1.0, vector, vector)
    for parts in ((None, modulation), (update, modulation), (update, None)):
        yield fused.modulate, tokens, *parts
    yield fused.activate, tokens, tokens, "gelu", None
    yield fused.join_heads, [fused.Heads(heads)], 2, None
    yield fused.join_heads, [fused.Heads(heads, blank(128))], 2, torch.empty(1, 1, 512, 64, 2, 2)
    yield fused.attention, heads, heads, heads, None


def _calls(blank: Callable[..., torch.Tensor], network: Network) -> Iterator[tuple[Any, ...]]:
    if network == "transformer":
        yield from _transformer_calls(blank)
        return
    image, channels = blank(1, 2, 2, 64).permute(0, 3, 1, 2), blank(64)
    yield fused.add_bias, image, channels, None, None
    yield fused.upsample_convolve, image, None, blank(64, 64, 3, 3), blank(256, 64, 2, 2), channels
    yield fused.norm_groups, image, None, None, 32, channels, channels, 1e-5, True
    if network == "unet":
        for width in (640, 1280):
            yield fused.norm_rows, blank(2, width), None, blank(width), blank(width), 1e-5
        for tokens in (2, 512):
            heads = blank(2, tokens, 2, 64).transpose(1, 2)
            yield fused.attention, heads, heads, heads, 1.0
        yield fused.grouped_linear, blank(2, 64), torch.empty(1, dtype=torch.int64), blank(64, 64)
        if cores := launch.hopper_cores():
            for rows in (2, 128 * cores):  # Half tiles, and whole ones.
                yield fused.linear_geglu, blank(rows, 64), blank(256, 64), blank(256)
        else:
            yield fused.geglu, blank(2, 256)
