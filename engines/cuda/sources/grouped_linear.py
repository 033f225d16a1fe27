"""Many products of one short input in one launch, reading each weight where it lies."""

import triton.language as tl

from .declare import HALF, Addresses, Int, Tensor, Width, kernel, variants


@kernel(variants(T=HALF, ROWS=64, COLUMNS=128, DEPTH=64, num_warps=4, num_stages=3), targets=(80, 90))
def grouped_linear(
    x: Tensor, addresses: Addresses, out: Tensor, rows: Int, width: Width, depth: Width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    weight = tl.multiple_of(tl.load(addresses + tl.program_id(2)).to(tl.pointer_type(x.dtype.element_ty)), 16)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    k = tl.arange(0, DEPTH)
    x += row[:, None] * depth + k[None, :]
    weight += column[None, :] * depth + k[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        a = tl.load(x + start, row[:, None] < rows, 0.0)
        b = tl.load(weight + start, column[None, :] < width, 0.0)
        total = tl.dot(a, b, total)
    at = (tl.program_id(2).to(tl.int64) * rows + row[:, None]) * width + column[None, :]
    tl.store(out + at, total, (row[:, None] < rows) & (column[None, :] < width))
