"""fp16 matrix multiplications and convolutions at a GeForce's full rate, with what follows them in their epilogue.

A call with too few tiles to fill the card goes to the library, which can split a sum between multiprocessors.
Tiles have 64 columns, so that several share a multiprocessor. With `wide` they may have 128, which loads a third less.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..fused import Unfit
from . import launch
from .add_bias import add_bias
from .convolve import convolve
from .launch import Kernel, cdiv, pixels, require
from .linear_geglu import linear_geglu

RUN = 64
"""The terms that are summed in fp16. A layer's input channels must be a multiple of it."""

_ROWS = 128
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
    require(residual is None or residual.shape == shape)
    out = out if out is not None and out.is_contiguous() else x.new_empty(shape)
    return _multiply(x, [weight], bias, residual, out, geglu=False, wide=wide)


def two_level_linears(x: Tensor, *weights: Tensor, wide: bool = False) -> Sequence[Tensor]:
    out = x.new_empty((len(weights), *x.shape[:-1], len(weights[0])))
    return _multiply(x, weights, None, None, out, geglu=False, wide=wide).unbind()


def two_level_geglu(x: Tensor, weight: Tensor, bias: Tensor, *, wide: bool = False) -> Tensor:
    if not _tiling(x.numel() // x.shape[-1], len(weight), wide):
        return linear_geglu(x, weight, bias)
    require(len(weight) % 2 == 0)
    return _multiply(x, [weight], bias, None, x.new_empty((*x.shape[:-1], len(weight) // 2)), geglu=True, wide=wide)


def _multiply(
    x: Tensor,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    *,
    geglu: bool,
    wide: bool,
) -> Tensor:
    (columns, depth), rows = weights[0].shape, x.numel() // x.shape[-1]
    require(x.shape[-1] == depth and depth % RUN == 0 and max(rows, columns * depth) < 2**30)
    require(len(weights) <= 3 and all(weight.shape == (columns, depth) for weight in weights))
    require(bias is None or bias.shape == (columns,))
    if not (tiling := _tiling(rows, columns, wide, len(weights))):
        raise Unfit
    _linear(
        (tiling[0], 1, 1),
        x.contiguous(), *[weight.contiguous() for weight in weights], *[out] * (3 - len(weights)),
        out if bias is None else bias.contiguous(), out if residual is None else residual.contiguous(), out,
        rows, out.shape[-1], depth, len(weights), int(bias is not None), int(residual is not None),
        COLUMNS=tiling[1], GEGLU=geglu, num_warps=tiling[1] // 16, num_stages=3,
    )  # fmt: skip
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
    (batch, channels, height, width), (outputs, _, size, _) = x.shape, weight.shape
    sides = [(side + 2 * padding - size) // stride + 1 for side in (height, width)]
    shape, rows = (batch, outputs, *sides), batch * sides[0] * sides[1]
    require(weight.shape[1:] == (channels, size, size) and size <= 3 and channels % RUN == 0 and min(sides) > 0)
    require(max(rows, weight.numel(), size * width * channels) < 2**30)
    require(residual is None or residual.shape == shape)
    require(all(each is None or each.shape == (outputs,) for each in (bias, residual_bias)))
    if not (tiling := _tiling(rows, outputs, wide)):
        result = convolve(x, weight, stride, padding)
        return result if bias is None else add_bias(result, bias, residual, residual_bias, out=out)
    if out is None:
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    _convolve(
        (tiling[0], 1, 1),
        pixels(x), pixels(weight), out if bias is None else bias.contiguous(),
        out if residual is None else pixels(residual), out if residual_bias is None else residual_bias.contiguous(),
        out, rows, outputs, channels, height, width, *sides, size, stride, padding,
        *[int(each is not None) for each in (bias, residual, residual_bias)],
        COLUMNS=tiling[1], ONE_RUN=launch.accumulates_in_half(x.dtype), num_warps=tiling[1] // 16, num_stages=3,
    )  # fmt: skip
    return out


def _tiling(rows: int, columns: int, wide: bool, parts: int = 1) -> tuple[int, int] | None:
    """The number of tiles and their width."""
    half, whole = (cdiv(rows, _ROWS) * cdiv(columns, width) * parts for width in (64, 128))
    if rows < _ROWS or half < launch.card().cores or not launch.has_fast_dot(torch.float16):
        return None
    return (whole, 128) if wide and not launch.prefers_half_tiles(half, whole) else (half, 64)
