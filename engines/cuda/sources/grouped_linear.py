"""A grouped GEMM: multiplies one short input by many weights in one launch, without copying the weights."""

import triton.language as tl

from .declare import HALF, Addresses, Int, Tensor, Width, kernel, variants


@kernel(variants(T=HALF, BLOCK_M=64, BLOCK_N=128, BLOCK_K=64, num_warps=4, num_stages=3), targets=(80, 90))
def grouped_linear(
    x: Tensor, addresses: Addresses, out: Tensor, M: Int, N: Width, K: Width,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    weight = tl.multiple_of(tl.load(addresses + tl.program_id(2)).to(tl.pointer_type(x.dtype.element_ty)), 16)
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x += row[:, None] * K + k[None, :]
    weight += column[None, :] * K + k[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        a = tl.load(x + start, row[:, None] < M, 0.0)
        b = tl.load(weight + start, column[None, :] < N, 0.0)
        total = tl.dot(a, b, total)
    at = (tl.program_id(2).to(tl.int64) * M + row[:, None]) * N + column[None, :]
    tl.store(out + at, total, (row[:, None] < M) & (column[None, :] < N))
