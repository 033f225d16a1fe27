"""The feed-forward's first GEMM with a GEGLU epilogue, so that the 2N-column intermediate never reaches memory."""

import triton.language as tl

from .declare import FP8, HALF, Int, Tensor, Width, kernel, variants
from .geglu import gelu

Inputs = tl.constexpr("tensordesc<{U}[{BLOCK_M},{BLOCK_K}]>")
Weights = tl.constexpr("tensordesc<{U}[2,{BLOCK_N},{BLOCK_K}]>")
Outputs = tl.constexpr("tensordesc<{T}[{BLOCK_M},{BLOCK_N}]>")
Scales = tl.constexpr("*{S}")


def _tiles(kind, operands, columns, stages):
    scaled = operands == FP8
    types = {"T": kind, "U": operands, "S": "fp32" if scaled else kind}
    block_k = 128 if scaled else 64
    return variants(
        **types, BLOCK_M=128, BLOCK_N=columns, BLOCK_K=block_k, BAND=16, SCALED=scaled, num_warps=8, num_stages=stages
    )


@kernel(
    *(_tiles(kind, *tiles) for kind in HALF for tiles in ((kind, 64, 5), (kind, 128, 4), (FP8, 128, 3))), targets=(90,)
)
def linear_geglu(
    x: Inputs, weight: Weights, bias: Tensor, out: Outputs, x_scale: Scales, weight_scale: Scales, peaks: Scales,
    M: Int, N: Width, K: Width,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BAND: tl.constexpr, SCALED: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(M, BLOCK_M), N // BLOCK_N
    peak = tl.zeros((BLOCK_M,), tl.float32)
    if SCALED:
        scale = tl.load(x_scale) * tl.load(weight_scale)
    # A persistent kernel with one program per SM, so that a tile's loads overlap the previous tile's epilogue.
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        # Tiles are walked in bands of rows, whose inputs stay in the L2 cache.
        first, within = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - first, BAND)
        top, left = (first + within % height) * BLOCK_M, within // height * BLOCK_N
        both = tl.zeros((BLOCK_M, 2 * BLOCK_N), tl.float32)
        for k in range(tl.cdiv(K, BLOCK_K)):
            halves = weight.load([0, left, k * BLOCK_K]).reshape(2 * BLOCK_N, BLOCK_K)
            both = tl.dot(x.load([top, k * BLOCK_K]), halves.T, both)
        if SCALED:
            both *= scale
        value, gate = both.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
        column = left + tl.arange(0, BLOCK_N)
        value += tl.load(bias + column).to(tl.float32)[None, :]
        gate += tl.load(bias + N + column).to(tl.float32)[None, :]
        result = value * gelu(gate)
        if SCALED:
            peak = tl.maximum(peak, tl.where(top + tl.arange(0, BLOCK_M) < M, tl.max(tl.abs(result), 1), 0.0))
        out.store([top, left], result.to(out.dtype))
    if SCALED:
        tl.store(peaks + tl.program_id(0), tl.max(peak, 0))
