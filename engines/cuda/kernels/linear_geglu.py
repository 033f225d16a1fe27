"""The feed-forward's first product with GEGLU in its epilogue, so the doubled width never reaches memory.

Only Hopper's tensor copy engine keeps a Triton product level with cuBLAS. Other cards use cuBLAS and `geglu`.
"""

import math

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from ..fused import FP8
from . import launch
from .geglu import geglu, gelu
from .launch import HALF, cdiv, kernel
from .linear_fp8 import linear_fp8

_ROWS, _COLUMNS, _DEPTH_BYTES, _BAND = 128, 128, 128, 16
_HALF_TILE_COST = 0.55


@kernel("rows")
def _linear_geglu(
    x, weight, bias, out, x_scale, weight_scale, peaks, rows, width, depth,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr, SCALED: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(rows, ROWS), width // COLUMNS
    peak = tl.zeros((ROWS,), tl.float32)
    if SCALED:
        scale = tl.load(x_scale) * tl.load(weight_scale)
    # One program a multiprocessor, so that a tile's loads start while the tile before it is in its epilogue.
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        # Tiles are walked in bands of rows, whose inputs stay in the L2 cache.
        first, within = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - first, BAND)
        top, left = (first + within % height) * ROWS, within // height * COLUMNS
        both = tl.zeros((ROWS, 2 * COLUMNS), tl.float32)
        for k in range(tl.cdiv(depth, DEPTH)):
            halves = weight.load([0, left, k * DEPTH]).reshape(2 * COLUMNS, DEPTH)
            both = tl.dot(x.load([top, k * DEPTH]), halves.T, both)
        if SCALED:
            both *= scale
        value, gate = both.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        column = left + tl.arange(0, COLUMNS)
        value += tl.load(bias + column).to(tl.float32)[None, :]
        gate += tl.load(bias + width + column).to(tl.float32)[None, :]
        result = value * gelu(gate)
        if SCALED:
            peak = tl.maximum(peak, tl.where(top + tl.arange(0, ROWS) < rows, tl.max(tl.abs(result), 1), 0.0))
        out.store([top, left], result.to(out.dtype))
    if SCALED:
        tl.store(peaks + tl.program_id(0), tl.max(peak, 0))


def linear_geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x, weight = x.contiguous(), weight.contiguous()
    if launch.accumulates_in_half(x.dtype) or not _fits(x, weight, bias):
        return geglu(F.linear(x, weight, bias))
    return _launch(x, weight, bias, bias, bias)[0]


def linear_geglu_fp8(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    if not _fits(x, weight, bias):
        result = geglu(linear_fp8(x, x_scale, weight, weight_scale, bias, bias.dtype))
        return result, torch.linalg.vector_norm(result, math.inf).float()[None]
    return _launch(x, weight, bias, x_scale, weight_scale)


def _fits(x: Tensor, weight: Tensor, bias: Tensor) -> bool:
    aligned = all(number % 16 == 0 for number in (weight.shape[1], x.data_ptr(), weight.data_ptr()))
    aligned &= x.shape[-1] == weight.shape[1]
    return aligned and len(weight) % (2 * _COLUMNS) == 0 and bias.dtype in HALF and launch.hopper_cores() > 0


def _launch(x: Tensor, weight: Tensor, bias: Tensor, x_scale: Tensor, weight_scale: Tensor) -> tuple[Tensor, Tensor]:
    from triton.tools.tensor_descriptor import TensorDescriptor  # New in Triton 3.4, and other cards do not need it.

    width, depth = weight.shape[0] // 2, weight.shape[1]
    rows, step, scaled = x.numel() // depth, _DEPTH_BYTES // x.element_size(), x.dtype == FP8
    cores, tiles = launch.hopper_cores(), cdiv(rows, _ROWS) * (width // _COLUMNS)
    # Half tiles do less for their loads, but leave fewer multiprocessors idle in the last round.
    halved = not scaled and _HALF_TILE_COST * cdiv(2 * tiles, cores) < cdiv(tiles, cores)
    columns, stages = (_COLUMNS // 2, 5) if halved else (_COLUMNS, 3 if scaled else 4)
    programs = min(cores, tiles * _COLUMNS // columns)
    out = bias.new_empty((*x.shape[:-1], width))
    peaks = bias.new_empty(programs, dtype=torch.float32) if scaled else bias
    _linear_geglu(
        (programs, 1, 1),
        TensorDescriptor(x, [rows, depth], [depth, 1], [_ROWS, step]),
        TensorDescriptor(weight, [2, width, depth], [width * depth, depth, 1], [2, columns, step]),
        bias.contiguous(),
        TensorDescriptor(out, [rows, width], [width, 1], [_ROWS, columns]),
        x_scale, weight_scale, peaks, rows, width, depth,
        ROWS=_ROWS, COLUMNS=columns, DEPTH=step, BAND=_BAND, SCALED=scaled, num_warps=8, num_stages=stages,
    )  # fmt: skip
    return out, peaks
