"""The autotuned operations, their shape classes, and a sample input for each class."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import constants, fused
from .dispatch import Function
from .kernels import KERNELS, launch
from .kernels.attention import FEW_KEYS, padded_head
from .kernels.two_level import RUN

Draw = Callable[..., Tensor]
"""Returns a random tensor of the given sizes."""

LARGE = 4096
"""The largest dimension that is benchmarked. Beyond it, a kernel's throughput hardly changes."""
_DENSE, _CHAINED = "dense block", "chained convolutions"


@dataclass(frozen=True, eq=False)
class Tunable:
    label: str
    """A format string for the sizes of a class."""
    operation: Function
    sample: Callable[..., tuple[Any, ...]]
    """Makes the operation's arguments from a `Draw` and the sizes of a class."""
    candidates: Mapping[str, Mapping[str, Any]]
    """Each candidate's keyword arguments for the kernel, by name. Forcing our kernels selects the first."""


class ShapeClass(NamedTuple):
    tunable: Tunable
    dtype: torch.dtype
    sizes: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {self.tunable.label.format(*self.sizes)}"


def _gemm_sample(draw: Draw, m: int, n: int, k: int) -> tuple[Any, ...]:
    return draw(m, k), draw(n, k), draw(n), None


def _convolution_sample(draw: Draw, channels: int) -> tuple[Any, ...]:
    """Returns a convolution's arguments, sized to give each SM the same work on any GPU and channel count."""
    lines = max(1, launch.card().sms * 2**20 // channels**2 // 2)
    x, weight = draw(1, lines + 2, 64, channels), draw(channels, 3, 3, channels)
    return x.movedim(3, 1), weight.movedim(3, 1), 1, 1, None, None, None


def _video_sample(draw: Draw, channels: int) -> tuple[Any, ...]:
    x = draw(1, 4, max(2, launch.card().sms * 2**17 // channels**2), 64, channels).movedim(4, 1)
    return 0, [x], draw(channels, channels, 3, 3, 3), (1, 1, 1), (0, 1, 1), (1, 1, 1), 1


def _chain_sample(draw: Draw, kind: str, channels: int) -> tuple[Any, ...]:
    widths = [(32, channels + 32 * each) for each in range(4)] + [(channels, channels + 128)]
    widths = widths if kind == _DENSE else [(channels, channels)] * (3 if kind == _CHAINED else 1)
    layers = [
        fused.ConvLayer(False, draw(*each, 3, 3), draw(each[0]), slope=0.2, joins=kind == _DENSE) for each in widths
    ]
    x = draw(1, max(2, launch.card().sms * 2**17 // channels**2), 64, channels).movedim(3, 1)
    return x, [*layers[:-1], layers[-1]._replace(joins=False, is_output=True)]


def _narrow_sample(draw: Draw, channels: int, size: int) -> tuple[Any, ...]:
    return draw(1, 4 * launch.card().sms, 512, channels).movedim(3, 1), draw(channels, channels, size, size)


def _attention_sample(draw: Draw, head_dim: int, keys: int, masked: str) -> tuple[Any, ...]:
    """Returns attention's arguments, with enough heads to give each SM eight tiles of queries."""
    heads = launch.cdiv(launch.card().sms, 4)
    q, k, v = (draw(1, tokens, heads, head_dim).transpose(1, 2) for tokens in (LARGE, keys, keys))
    return q, k, v, None, draw(1, 1, 1, keys) if masked else None


def _grouped_sample(draw: Draw) -> tuple[Any, ...]:
    weights = draw(20, 1280, 2048).unbind()
    return draw(2, 77, 2048), constants.address_table(*weights), *weights


def _projections_sample(draw: Draw, count: int, m: int, n: int, k: int) -> tuple[Any, ...]:
    return draw(m, k), *draw(count, n, k).unbind()


def _wide_attention_sample(draw: Draw) -> tuple[Any, ...]:
    return draw(1, 1, 2048, 512), *draw(2, 1, 1, 16384, 512), None


_TILES = {"narrow tiles": {}, "wide tiles": {"wide": True}}
_ACCUMULATORS = {"fp16 accumulation": {}, "fp32 accumulation": {"in_half": False}}
_ATTENTIONS = {
    "fp16 accumulation": {},
    "fp32 accumulation": {"kernel": "fp32"},
    "Hopper's kernel": {"kernel": "hopper"},
}

GEMM = Tunable("GEMM {}x{}x{}", fused.two_level_linear, _gemm_sample, _TILES)
CONVOLUTION = Tunable("convolution of {} channels", fused.two_level_convolve, _convolution_sample, _TILES)
VIDEO = Tunable("video convolution of {} channels", fused.two_level_convolve_frames, _video_sample, _TILES)
CHAIN = Tunable("{} of {} channels", fused.convolve_chain, _chain_sample, _ACCUMULATORS)
NARROW = Tunable("convolution of {0} channels, {1}x{1}", fused.narrow_convolve, _narrow_sample, {"folded": {}})
ATTENTION = Tunable("attention with heads of {} over {} keys{}", fused.attention, _attention_sample, _ATTENTIONS)
GROUPED = Tunable("cross-attention projections", fused.grouped_linear, _grouped_sample, {"one launch": {}})
PROJECTIONS = Tunable("{} projections {}x{}x{}", fused.linears, _projections_sample, {"stacked": {}})
VAE_ATTENTION = Tunable("VAE attention", fused.wide_attention, _wide_attention_sample, {"two GEMMs": {}})


def gemm(dtype: torch.dtype, m: int, n: int, k: int) -> ShapeClass:
    return ShapeClass(GEMM, dtype, (_bucket(m), _bucket(n), _bucket(k)))


def convolution(dtype: torch.dtype, weight: Sequence[int]) -> ShapeClass:
    """Classifies a convolution by its weight's shape. 96 stands for all channel counts that need `SHORT_RUN`."""
    channels = 96 if weight[1] % RUN else 128 if min(weight[:2]) < 192 else 256 if min(weight[:2]) < 384 else 512
    return ShapeClass(VIDEO if len(weight) == 5 else CONVOLUTION, dtype, (channels,))


def chain(weights: Sequence[Sequence[int]]) -> ShapeClass:
    """Classifies a chain of fp32 convolutions by the shapes of its weights."""
    is_dense = any(later[1] != earlier[0] for earlier, later in pairwise(weights))
    kind = _DENSE if is_dense else _CHAINED if len(weights) > 1 else "convolution"
    return ShapeClass(CHAIN, torch.float32, (kind, min(512, launch.power_of_two(max(64, *weights[0][:2])))))


def attention(dtype: torch.dtype, head_dim: int, keys: int, is_masked: bool = False) -> ShapeClass:
    """Classifies attention. A head dimension that our kernels pad heavily stays exact, as the library pads less."""
    head_dim = head_dim if head_dim < padded_head(head_dim) * 7 // 8 else padded_head(head_dim)
    keys = 77 if keys <= FEW_KEYS else 512 if keys < 768 else _bucket(keys)
    return ShapeClass(ATTENTION, dtype, (head_dim, keys, ", masked" * is_masked))


def _bucket(size: int) -> int:
    return 256 if size < 512 else 1024 if size < 2048 else LARGE


def _linear_class(x: Tensor, weight: Tensor, *_: Any) -> ShapeClass:
    return gemm(x.dtype, math.prod(x.shape[:-1]), *weight.shape)


def _projections_class(x: Tensor, *weights: Tensor) -> ShapeClass:
    """Classifies stacked projections by nearly exact sizes, because the gain depends on cuBLAS's choice of tiles."""
    m = min(2 * LARGE, launch.power_of_two(max(128, math.prod(x.shape[:-1]))))
    return ShapeClass(PROJECTIONS, x.dtype, (len(weights), m, *weights[0].shape))


def _attention_class(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None = None) -> ShapeClass:
    return attention(q.dtype, q.shape[3], k.shape[2], mask is not None)


def _cudnn(
    x: Tensor, weight: Tensor, stride: int, padding: int, bias: Tensor | None, *residuals: Any, out: Any = None
) -> Any:
    result = KERNELS[fused.convolve](x, weight, stride, padding)
    return result if bias is None else KERNELS[fused.add_bias](result, bias, *residuals, out=out)


CLASSES: dict[Function, Callable[..., ShapeClass]] = {
    fused.two_level_linear: _linear_class,
    fused.two_level_linears: _linear_class,
    fused.two_level_geglu: _linear_class,
    fused.two_level_convolve: lambda x, weight, *_: convolution(weight.dtype, weight.shape),
    fused.two_level_convolve_frames: lambda blank, parts, weight, *_: convolution(weight.dtype, weight.shape),
    fused.convolve_chain: lambda x, layers: chain([layer.weight.shape for layer in layers]),
    fused.narrow_convolve: lambda x, weight: ShapeClass(NARROW, x.dtype, tuple(weight.shape[1:3])),
    fused.attention: _attention_class,
    fused.grouped_linear: lambda x, *_: ShapeClass(GROUPED, x.dtype),
    fused.linears: _projections_class,
    fused.wide_attention: lambda q, *_: ShapeClass(VAE_ATTENTION, q.dtype),
}
"""Maps each tuned operation to the function that classifies its arguments."""

LIBRARY: dict[Function, Function] = {
    **{operation: operation for operation in CLASSES},
    fused.two_level_geglu: KERNELS[fused.linear_geglu],
    fused.two_level_convolve: _cudnn,
    fused.narrow_convolve: lambda x, weight: KERNELS[fused.convolve](x, weight, 1, weight.shape[3] // 2),
    fused.two_level_convolve_frames: KERNELS[fused.convolve_frames],
}
"""Maps each tuned operation to the implementation that runs when our kernel is slower or does not fit."""

TYPICAL = [
    gemm(torch.float16, 2048, 1280, 1280),
    gemm(torch.bfloat16, 4608, 3072, 3072),
    convolution(torch.float16, (640, 640, 3, 3)),
    convolution(torch.bfloat16, (256, 256, 3, 3)),
    convolution(torch.bfloat16, (96, 96, 3, 3, 3)),
    chain([(32, 64, 3, 3), (32, 96, 3, 3)]),
    attention(torch.float16, 64, 77),
    attention(torch.float16, 64, 4096),
    attention(torch.bfloat16, 128, 4608),
    ShapeClass(GROUPED, torch.float16),
    ShapeClass(VAE_ATTENTION, torch.bfloat16),
]
"""Shape classes of SDXL, Flux, Wan and ESRGAN, which `doctor` and `bench` report."""
