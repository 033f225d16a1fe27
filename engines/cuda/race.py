"""Times each kind of our kernels against the library's, on a few of SDXL's shapes at 1024x1024 in fp16."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.fallback import is_out_of_memory
from ...graph.tree import tensors_in
from . import constants, fused
from .eager import attention_backends
from .kernels import KERNELS, launch, with_wide_tiles

log = logging.getLogger("onediff_comfy")

PRODUCTS, CONVOLUTIONS = "matrix multiplications", "convolutions"
ATTENTION, GROUPED, VAE_ATTENTION = "attention", "cross-attention projections", "a VAE's attention"
WIDE = "wide tiles"
"""They race against our own narrow ones, and the winner goes on."""

MARGIN = 1.05
_ROUNDS, _TOLERANCE = 4, 1e-2
_HOPELESS = 0.7
"""A kind that is this slow runs no further heat, because the driver takes long over each new kernel."""
_HEAD_START = 2_000_000
"""The GPU's clocks for which it waits while the CPU launches a call, so that only the kernels are timed."""

Draw = Callable[..., Tensor]
Heat = tuple[Any, ...]
"""One of our operations, what runs in its place if it loses, and their arguments."""


def _tiles(draw: Draw) -> Iterator[Heat]:
    yield fused.two_level_linear, KERNELS[fused.two_level_linear], draw(2048, 1280), draw(3840, 1280), None, None


def _products(draw: Draw) -> Iterator[Heat]:
    x = draw(2048, 1280)
    yield fused.two_level_linears, fused.linears, x, *draw(3, 1280, 1280)
    yield fused.two_level_geglu, KERNELS[fused.linear_geglu], x, draw(10240, 1280), draw(10240)
    yield fused.two_level_linear, fused.two_level_linear, draw(2048, 5120), draw(1280, 5120), draw(1280), None


def _convolutions(draw: Draw) -> Iterator[Heat]:
    def cudnn(x: Tensor, weight: Tensor, stride: int, padding: int, *epilogue: None) -> Any:
        return KERNELS[fused.convolve](x, weight, stride, padding)

    for channels, side in ((320, 128), (1280, 32)):
        x, weight = (draw(count, size, size, channels).movedim(3, 1) for count, size in ((2, side), (channels, 3)))
        yield fused.two_level_convolve, cudnn, x, weight, 1, 1, None, None, None


def _attention(draw: Draw) -> Iterator[Heat]:
    for keys in (77, 1024):
        heads = (draw(2, tokens, 20, 64).transpose(1, 2) for tokens in (1024, keys, keys))
        yield fused.attention, fused.attention, *heads, None


def _grouped(draw: Draw) -> Iterator[Heat]:
    weights = draw(20, 1280, 2048).unbind()
    yield fused.grouped_linear, fused.grouped_linear, draw(2, 77, 2048), constants.address_table(*weights), *weights


def _vae_attention(draw: Draw) -> Iterator[Heat]:
    yield fused.wide_attention, fused.wide_attention, draw(1, 1, 4096, 512), *draw(2, 1, 1, 16384, 512), None


HEATS = {
    WIDE: _tiles,
    PRODUCTS: _products,
    CONVOLUTIONS: _convolutions,
    ATTENTION: _attention,
    GROUPED: _grouped,
    VAE_ATTENTION: _vae_attention,
}


@torch.inference_mode()
def speed_ups(device: torch.device) -> dict[str, float]:
    """For each kind, the library's time over ours. It is 0 if ours cannot run on this card or gives another result."""
    generator = torch.Generator(device).manual_seed(0)  # The global one belongs to the sampler.

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float16).mul_(0.25)

    results = dict.fromkeys(HEATS, 0.0)
    with attention_backends(device):  # torch's first call of attention overrides the order that is asked for.
        F.scaled_dot_product_attention(*draw(3, 1, 1, 1, 8).float())
    for kind in HEATS if launch.has_fast_dot(torch.float16) else ():
        kernels = with_wide_tiles() if kind == WIDE or results.get(WIDE, 0) >= MARGIN else KERNELS
        try:
            with attention_backends(device):
                results[kind] = _speed_up(HEATS[kind](draw), kernels)
        except Exception as error:  # A build that the driver refuses, or a shape that cuDNN rejects.
            if is_out_of_memory(error):
                raise
            log.warning("Our kernels for %s failed in their race, so torch's are used", kind, exc_info=True)
    return results


def _speed_up(heats: Iterator[Heat], kernels: Mapping[Any, Callable[..., Any]]) -> float:
    ours_ms = library_ms = 0.0
    for operation, rival, *args in heats:
        ours, library = partial(kernels[operation], *args), partial(rival, *args)
        try:
            if not all(map(_agree, tensors_in(ours()), tensors_in(library()))):
                return 0.0
        except fused.Unfit:  # The library takes this shape whoever wins.
            continue
        rounds = [(milliseconds(ours), milliseconds(library)) for _ in range(_ROUNDS)]
        ours_ms += min(mine for mine, _ in rounds)
        library_ms += min(theirs for _, theirs in rounds)
        if library_ms < _HOPELESS * ours_ms:
            break
    return ours_ms and library_ms / ours_ms


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    distance, length = (torch.linalg.vector_norm(x, dtype=torch.float32) for x in (ours - theirs, theirs))
    return bool(distance <= _TOLERANCE * length)


def milliseconds(call: Callable[[], Any]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
