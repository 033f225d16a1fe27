"""The feed-forward's first product with GEGLU in its epilogue, so the doubled width never reaches memory."""

import triton.language as tl

from .declare import FP8, HALF, Int, Tensor, Width, kernel, variants
from .geglu import gelu

Inputs = tl.constexpr("tensordesc<{U}[{ROWS},{DEPTH}]>")
Weights = tl.constexpr("tensordesc<{U}[2,{COLUMNS},{DEPTH}]>")
Outputs = tl.constexpr("tensordesc<{T}[{ROWS},{COLUMNS}]>")
Scales = tl.constexpr("*{S}")


def _tiles(kind, operands, columns, stages):
    scaled = operands == FP8
    types = {"T": kind, "U": operands, "S": "fp32" if scaled else kind}
    depth = 128 if scaled else 64
    return variants(
        **types, ROWS=128, COLUMNS=columns, DEPTH=depth, BAND=16, SCALED=scaled, num_warps=8, num_stages=stages
    )


@kernel(
    *(_tiles(kind, *tiles) for kind in HALF for tiles in ((kind, 64, 5), (kind, 128, 4), (FP8, 128, 3))), targets=(90,)
)
def linear_geglu(
    x: Inputs, weight: Weights, bias: Tensor, out: Outputs, x_scale: Scales, weight_scale: Scales, peaks: Scales,
    rows: Int, width: Width, depth: Width,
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
