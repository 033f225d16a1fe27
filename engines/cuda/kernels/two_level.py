"""Launches GEMMs and convolutions at a GeForce's full tensor rate, with the bias and the residual in their epilogue.

bf16 operands are converted to fp16 a band of rows at a time, which bounds the scratch memory.
A call with too few tiles to fill the GPU is left to the library, which can use split-K.
BLOCK_N is 64, so that several programs share an SM. With `wide` it may be 128, which loads a third less.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import launch
from .launch import Kernel, cdiv, pixels, require
from .to_half import images_to_half, input_to_half, peaks_of, weights_to_half

RUN, SHORT_RUN = 64, 32
"""K-tile sizes: the terms accumulated in fp16. K must be a multiple of one. Only bf16 convolutions have both."""

_BLOCK_M, _MIN_LINES = 128, 8
_linear, _convolve = Kernel("two_level_linear"), Kernel("two_level_convolve")


def two_level_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor | None = None,
    *,
    wide: bool = False,
) -> Tensor:
    shape = (*x.shape[:-1], len(weight))
    require(residual is None or residual.shape == shape, "the residual's shape differs from the output's")
    out = out if out is not None and out.is_contiguous() else x.new_empty(shape)
    return _gemm(x, [weight], bias, residual, out, geglu=False, wide=wide)


def two_level_linears(x: Tensor, *weights: Tensor, wide: bool = False) -> Sequence[Tensor]:
    out = x.new_empty((len(weights), *x.shape[:-1], len(weights[0])))
    return _gemm(x, weights, None, None, out, geglu=False, wide=wide).unbind()


def two_level_geglu(x: Tensor, weight: Tensor, bias: Tensor, *, wide: bool = False) -> Tensor:
    require(len(weight) % 2 == 0, "N is odd")
    return _gemm(x, [weight], bias, None, x.new_empty((*x.shape[:-1], len(weight) // 2)), geglu=True, wide=wide)


def _gemm(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    *,
    geglu: bool,
    wide: bool,
) -> Tensor:
    (n, k), m, out_features = weights[0].shape, math.prod(x.shape[:-1]), out.shape[-1]
    require(x.shape[-1] == k, "the input and the weights differ in K")
    require(k % RUN == 0, "K is not a multiple of the K-tile")
    require(max(m, n * k) < 2**30, "the tensors are too large for 32-bit indices")
    require(len(weights) <= 3, "there are more than three weights")
    require(all(weight.shape == (n, k) for weight in weights), "the weights differ in shape")
    require(bias is None or bias.shape == (n,), "the bias has another shape")
    block_n, parts = _block_n(m, n, wide, len(weights)), len(weights)
    x, weights = x.reshape(m, k), [weight.contiguous() for weight in weights]
    x = x if x.stride(1) == 1 else x.contiguous()
    flags = int(bias is not None), int(residual is not None)
    bias, residual = (out if each is None else each.contiguous() for each in (bias, residual))

    def multiply(x: Tensor, x_scales: Tensor, residual: Tensor, result: Tensor) -> None:
        _linear(
            (cdiv(len(x), _BLOCK_M) * cdiv(n, block_n) * parts, 1, 1),
            x, x_scales, *weights, *[x] * (3 - parts), scales, bias, residual, result,
            x.stride(0), m * out_features, len(x), out_features, k, parts, *flags,
            BLOCK_N=block_n, GEGLU=geglu, num_warps=block_n // 16, num_stages=3,
        )  # fmt: skip

    if x.dtype == torch.float16:
        multiply(x, scales := out.view(torch.float32), residual, out)
        return out
    weights, scales = weights_to_half(weights)
    step = _BLOCK_M * cdiv(m, _BLOCK_M * cdiv(x.nbytes, launch.SCRATCH))
    for first in range(0, m, step):
        multiply(
            *input_to_half(x[first : first + step]),
            residual.view(-1, out_features)[first:],
            out.view(-1, out_features)[first:],
        )
    return out


def two_level_convolve(
    x: Tensor,
    weight: Tensor,
    stride: int,
    padding: int,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_bias: Tensor | None,
    out: Tensor | None = None,
    *,
    wide: bool = False,
) -> Tensor:
    """Launches a 2D convolution with its epilogue. `out`, if given, must be channels last."""
    images, weight = pixels(x).movedim(1, -1), weight.movedim(1, -1)[:, None]
    residual, target = (each if each is None else each.movedim(1, -1) for each in (residual, out))
    result = _convolve_images(0, [images], weight, stride, padding, bias, residual, residual_bias, target, wide)
    return result.movedim(3, 1) if out is None else out


def two_level_convolve_frames(
    blank: int, parts: Sequence[Tensor], weight: Tensor, stride: Any, padding: Any, *_: Any, wide: bool = False
) -> Tensor:
    """Convolves one bf16 video, which is `blank` frames of zeros followed by the parts."""
    require(
        all(len(part) == 1 and part.dtype == torch.bfloat16 for part in parts), "the input is not a single bf16 video"
    )
    frames, weight = [pixels(part)[0].movedim(0, -1) for part in parts], weight.movedim(1, -1)
    result = _convolve_images(blank, frames, weight, stride[1], padding[1], None, None, None, None, wide)
    return result[None].movedim(4, 1)


def _convolve_images(
    blank: int,
    parts: Sequence[Tensor],
    weight: Tensor,
    stride: int,
    padding: int,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_bias: Tensor | None,
    out: Tensor | None,
    wide: bool,
) -> Tensor:
    """Convolves NHWC images. The weight's second axis spans consecutive images, which makes a 3D convolution."""
    (height, width, channels), (outputs, frames, size) = parts[0].shape[1:], weight.shape[:3]
    out_height, out_width = ((side + 2 * padding - size) // stride + 1 for side in (height, width))
    count, is_converted = blank + sum(map(len, parts)), weight.dtype == torch.bfloat16
    shape, run = (count - frames + 1, out_height, out_width, outputs), RUN if channels % RUN == 0 else SHORT_RUN
    require(weight.shape[2:] == (size, size, channels), "the filter is not square over all input channels")
    require(size <= 3, "the filter is larger than 3x3")
    require(min(shape) > 0, "the output is empty")
    require(count < 2**16, "the batch is too large for the grid")
    require(channels % (SHORT_RUN if is_converted else RUN) == 0, "the channels are not a multiple of the K-tile")
    require(
        all(part.shape[1:] == (height, width, channels) and len(part) > 0 for part in parts),
        "the parts are empty or differ in shape",
    )
    require(
        max(math.prod(shape[:3]), weight.numel(), frames * height * width * channels) < 2**30,
        "the tensors are too large for 32-bit indices",
    )
    require(residual is None or residual.shape == shape, "the residual's shape differs from the output's")
    require(
        all(each is None or each.shape == (outputs,) for each in (bias, residual_bias)), "the bias has another shape"
    )
    block_n, out = _block_n(math.prod(shape[:3]), outputs, wide), weight.new_empty(shape) if out is None else out
    flags = [int(each is not None) for each in (bias, residual, residual_bias)]
    bias, residual, residual_bias = (out if x is None else x.contiguous() for x in (bias, residual, residual_bias))
    weight, one_run = weight.contiguous(), launch.accumulates_in_half(out.dtype)

    def convolve(x: Tensor, scale: Tensor, residual: Tensor, result: Tensor, above: int) -> None:
        rows = math.prod(result.shape[:3])
        _convolve(
            (cdiv(rows, _BLOCK_M) * cdiv(outputs, block_n), 1, 1),
            x, scale, weight, scales, bias, residual, residual_bias, result, rows, outputs, channels, x.shape[1],
            width, result.shape[1], out_height, out_width, frames, size, stride, above, padding, *flags,
            BLOCK_N=block_n, RUN=run, ONE_RUN=one_run, num_warps=block_n // 16, num_stages=3,
        )  # fmt: skip

    if not is_converted:
        convolve(parts[0], scales := out.view(torch.float32), residual, out, padding)
        return out
    ((weight,), scales), peaks = weights_to_half([weight.flatten(1)]), peaks_of(parts)
    step = max(_MIN_LINES, cdiv(out_height, cdiv(2 * count * height * width * channels, launch.SCRATCH)))
    for first in range(0, out_height, step):
        top, band = first * stride - padding, slice(first, first + step)
        sources = [part[:, max(0, top) : top + (step - 1) * stride + size] for part in parts]
        convolve(*images_to_half(blank, sources, peaks), residual[:, band], out[:, band], max(0, -top))
    return out


def _block_n(rows: int, columns: int, wide: bool, parts: int = 1) -> int:
    half, whole = (cdiv(rows, _BLOCK_M) * cdiv(columns, width) * parts for width in (64, 128))
    require(rows >= _BLOCK_M and half >= launch.card().sms, "there are too few tiles to fill the GPU")
    require(columns % 16 == 0, "N is not a multiple of 16")
    require(launch.has_fast_dot(torch.float16), "the GPU is older than Ampere")
    return 128 if wide and not launch.prefers_half_tiles(half, whole) else 64
