"""Launches the shipped kernels, and queries the GPU's capabilities."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....graph.layout import CHANNELS_LAST
from .. import archive, driver
from ..fused import Unfit

HALF = (torch.float16, torch.bfloat16)
SCRATCH = 128 << 20
"""The maximum bytes of activations that a kernel converts to fp16 at a time."""
_HALF_TILE_COST = 0.55


class Card(NamedTuple):
    generation: int
    """The compute capability, such as 86."""
    sms: int


class Tiles(NamedTuple):
    """A tensor that a kernel accesses through a TMA descriptor, on Hopper."""

    base: Tensor
    shape: Sequence[int]
    strides: Sequence[int]


def card() -> Card:
    return _card(torch.cuda.current_device())


@cache
def _card(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def hopper_sms() -> int:
    """Returns the number of SMs if the GPU is a Hopper, else 0."""
    generation, sms = card()
    return sms if generation == archive.HOPPER else 0


def prefers_half_tiles(half: int, whole: int) -> bool:
    """Returns whether `half` half-width tiles would finish sooner than `whole` full-width tiles.

    Half-width tiles have a lower arithmetic intensity, but leave fewer SMs idle in the last wave.
    """
    sms = card().sms
    return _HALF_TILE_COST * cdiv(half, sms) < cdiv(whole, sms)


def has_fast_dot(dtype: torch.dtype) -> bool:
    """Returns whether `tl.dot` uses tensor cores for this dtype. Before Ampere it does not, so library GEMMs run."""
    return dtype in HALF and card().generation >= 80


def allows_tf32() -> bool:
    """Returns whether the settings let cuDNN run fp32 convolutions in TF32, which has 11 significant bits."""
    cudnn = torch.backends.cudnn
    return cudnn.enabled and cudnn.allow_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def accumulates_in_half(dtype: torch.dtype) -> bool:
    """Returns whether cuBLAS may use fp16 accumulation (ComfyUI's `--fast`), twice as fast as fp32 on RTX cards."""
    return dtype == torch.float16 and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)


_Loaded = tuple[driver.Function, list[tuple[int, int]]]
"""A variant's function, and the position and element size of each integer that must span a multiple of 16 bytes."""


class Kernel:
    def __init__(self, name: str) -> None:
        self.name = name
        self._loaded: dict[tuple[Any, ...], _Loaded] = {}

    def __call__(self, grid: tuple[int, int, int], *args: Any, **settings: Any) -> None:
        """Launches the variant for `settings` and the dtypes. Raises `Unfit` for empty or unaligned arguments."""
        values, dtypes, bits = list(args), [], 0
        for position, arg in enumerate(args):
            if (kind := type(arg)) is not int and kind is not float:
                tensor = arg.base if kind is Tiles else arg
                address = tensor.data_ptr()
                values[position] = (address, arg.shape, arg.strides) if kind is Tiles else address
                dtypes.append(tensor.dtype)
                bits |= address
        key = (device := tensor.get_device(), *dtypes, *settings.values())
        if key not in self._loaded:
            self._loaded[key] = self._load(archive.variant_name(self.name, dtypes, settings))
        function, multiples = self._loaded[key]
        for position, element_size in multiples:
            bits |= element_size * args[position]
        require(bits % 16 == 0, "an address, size or stride is not a multiple of 16 bytes")
        require(0 not in grid, "the input is empty")
        function(grid, values, torch._C._cuda_getCurrentRawStream(device))

    def _load(self, variant: str) -> _Loaded:
        if (build := archive.build_for(variant, card().generation)) is None:
            raise LookupError(f"the pack has no build of {variant} for this card")
        multiples = [(at, 16 // int(kind[-1])) for at, kind in enumerate(build["parameters"]) if "/" in kind]
        return driver.Function(self.name, build), multiples


def require(condition: bool, reason: str) -> None:
    """Raises `Unfit` unless `condition` holds. This runs on every launch, so `reason` must be a string literal."""
    if not condition:
        raise Unfit(reason)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def pixels(x: Tensor) -> Tensor:
    """Returns `x` in channels last, which the image kernels index as rows of channels."""
    return x.contiguous(memory_format=CHANNELS_LAST[x.ndim])


def rows_of(x: Tensor) -> tuple[Tensor, int, int]:
    """Returns `x` as (batch, tokens, channels) with contiguous channels, and its batch and token strides."""
    x = x if x.ndim == 3 else x.flatten(1, -2)
    x = x if x.stride(2) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1)


def heads_of(x: Tensor) -> tuple[Any, ...]:
    """Returns a 4D Q, K or V with an aligned address and a contiguous head dimension, and its other three strides."""
    is_usable = x.stride(3) == 1 and x.data_ptr() % 16 == 0
    x = x if is_usable else x.clone(memory_format=torch.contiguous_format)
    return x, *x.stride()[:3]
