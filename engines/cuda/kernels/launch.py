"""Launches a shipped kernel, and tells what the card can run."""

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
"""The bytes of activations that a kernel converts to fp16 at a time."""
_HALF_TILE_COST = 0.55


class Card(NamedTuple):
    generation: int
    """Its compute capability, such as 86."""
    cores: int


class Tiles(NamedTuple):
    """A tensor that a Hopper's copy engine moves in tiles."""

    base: Tensor
    shape: Sequence[int]
    strides: Sequence[int]


def card() -> Card:
    return _card(torch.cuda.current_device())


@cache
def _card(index: int) -> Card:
    properties = torch.cuda.get_device_properties(index)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def hopper_cores() -> int:
    """The number of multiprocessors if the card is a Hopper, else 0."""
    generation, cores = card()
    return cores if generation == archive.HOPPER else 0


def prefers_half_tiles(half: int, whole: int) -> bool:
    """Takes the number of each. Half tiles do less for their loads, but leave fewer multiprocessors idle at the end."""
    cores = card().cores
    return _HALF_TILE_COST * cdiv(half, cores) < cdiv(whole, cores)


def has_fast_dot(dtype: torch.dtype) -> bool:
    """Before Ampere, Triton's products leave the tensor cores idle, so the libraries' are used."""
    return dtype in HALF and card().generation >= 80


def allows_tf32() -> bool:
    """Whether the settings let cuDNN round the operands of an fp32 convolution to 11 bits."""
    cudnn = torch.backends.cudnn
    return cudnn.enabled and cudnn.allow_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def accumulates_in_half(dtype: torch.dtype) -> bool:
    """ComfyUI's `--fast` lets cuBLAS sum in fp16, which on an RTX card is twice as fast as our kernels' fp32."""
    return dtype == torch.float16 and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)


_Loaded = tuple[driver.Function, list[tuple[int, int]]]
"""A variant's function, and the position and element size of each integer that must span a multiple of 16 bytes."""


class Kernel:
    def __init__(self, name: str) -> None:
        self.name = name
        self._loaded: dict[tuple[Any, ...], _Loaded] = {}

    def __call__(self, grid: tuple[int, int, int], *args: Any, **settings: Any) -> None:
        """`settings` and the tensors' types choose the variant. Raises `Unfit` for empty or unaligned arguments."""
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
        require(bits % 16 == 0 and 0 not in grid)
        function(grid, values, torch._C._cuda_getCurrentRawStream(device))

    def _load(self, variant: str) -> _Loaded:
        if (build := archive.build_for(variant, card().generation)) is None:
            raise LookupError(f"the pack has no build of {variant} for this card")
        multiples = [(at, 16 // int(kind[-1])) for at, kind in enumerate(build["parameters"]) if "/" in kind]
        return driver.Function(self.name, build), multiples


def require(condition: bool) -> None:
    if not condition:
        raise Unfit


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def pixels(x: Tensor) -> Tensor:
    """`x` in channels last, which the image kernels index as rows of channels."""
    return x.contiguous(memory_format=CHANNELS_LAST[x.ndim])


def rows_of(x: Tensor) -> tuple[Tensor, int, int]:
    """`x` as images of tokens whose channels lie side by side, with the strides of an image and of a token."""
    x = x if x.ndim == 3 else x.flatten(1, -2)
    x = x if x.stride(2) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1)
