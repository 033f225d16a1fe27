"""Fuses the bias and time-embedding adds, GroupNorm and a SiLU, in channels last."""

import triton.language as tl

from .activate import sigmoid
from .declare import FLOATS, Float, Floats, Int, Tensor, Width, kernel, variants


@kernel(variants(T=FLOATS, ROWS=32, COLUMNS=64))
def group_moments(
    x: Tensor, moments: Floats, area: Int, channels: Width, run: Int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    start = tl.program_id(1) * run
    count = tl.minimum(run, area - start)
    x += (tl.program_id(2).to(tl.int64) * area + start) * channels
    pivot = tl.load(x + column, column < channels, 0.0).to(tl.float32)
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in tl.range(0, count, ROWS, num_stages=3):
        row = top + tl.arange(0, ROWS)
        inside = (row[:, None] < count) & (column[None, :] < channels)
        value = tl.load(x + row[:, None].to(tl.int64) * channels + column[None, :], inside, 0.0).to(tl.float32)
        deviation = tl.where(inside, value - pivot[None, :], 0.0)
        first += deviation
        second += deviation * deviation
    total = tl.sum(first, 0)
    moments += (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 2 * channels + column
    tl.store(moments, pivot + total / count, column < channels)
    tl.store(moments + channels, tl.sum(second, 0) - total * (total / count), column < channels)


@kernel(variants(T=FLOATS, MERGE=1024, num_warps=8))
def group_affine(
    moments: Floats, bias: Tensor, shift: Tensor, gamma: Tensor, beta: Tensor, affine: Floats, area: Int,
    channels: Width, run: Int, runs: Int, width: Int, has_bias: Int, has_shift: Int, eps: Float, MERGE: tl.constexpr,
):  # fmt: skip
    image, left = tl.program_id(1), tl.program_id(0) * width
    moments += image * runs * 2 * channels
    shift += image * channels
    lane = tl.arange(0, MERGE)

    # Each lane merges its share of the (run, channel) parts; the lanes are merged afterwards.
    count = tl.zeros((MERGE,), tl.float32)
    mean = tl.zeros((MERGE,), tl.float32)
    squares = tl.zeros((MERGE,), tl.float32)
    for base in range(0, runs * width, MERGE):
        part, column = (base + lane) // width, left + (base + lane) % width
        inside = part < runs
        size = tl.where(inside, tl.minimum(run, area - part * run), 0).to(tl.float32)
        centre = tl.load(moments + part * 2 * channels + column, inside, 0.0)
        centre += tl.load(bias + column, inside & (has_bias != 0), 0.0).to(tl.float32)
        centre += tl.load(shift + column, inside & (has_shift != 0), 0.0).to(tl.float32)
        share = size / tl.maximum(count + size, 1.0)
        step = centre - mean
        squares += tl.load(moments + (part * 2 + 1) * channels + column, inside, 0.0) + step * (step * count * share)
        mean += step * share
        count += size
    total = tl.sum(count, 0)
    group_mean = tl.sum(mean * (count / total), 0)
    variance = tl.sum(squares + count * (mean - group_mean) * (mean - group_mean), 0) / total

    column, inside = left + lane, lane < width
    added = tl.load(bias + column, inside & (has_bias != 0), 0.0).to(tl.float32)
    added += tl.load(shift + column, inside & (has_shift != 0), 0.0).to(tl.float32)
    affine += image * 3 * channels + column
    tl.store(affine, group_mean - added, inside)
    scale = tl.load(gamma + column, inside).to(tl.float32) / tl.sqrt(tl.maximum(variance, 0.0) + eps)
    tl.store(affine + channels, scale, inside)
    tl.store(affine + 2 * channels, tl.load(beta + column, inside).to(tl.float32), inside)


@kernel(variants(T=FLOATS, ROWS=64, COLUMNS=64))
def group_apply(
    x: Tensor, affine: Floats, out: Tensor, area: Int, channels: Width, silu: Int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    across, image = tl.cdiv(channels, COLUMNS), tl.program_id(1)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    at = (image.to(tl.int64) * area + row[:, None]) * channels + column[None, :]
    inside = (row[:, None] < area) & (column[None, :] < channels)
    affine += image * 3 * channels + column
    centre = tl.load(affine, column < channels)[None, :]
    scale = tl.load(affine + channels, column < channels)[None, :]
    offset = tl.load(affine + 2 * channels, column < channels)[None, :]
    y = (tl.load(x + at, inside).to(tl.float32) - centre) * scale + offset
    if silu != 0:
        y *= sigmoid(y)
    tl.store(out + at, y, inside)
