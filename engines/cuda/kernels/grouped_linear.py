"""Many products of one short input in one launch, reading each weight where it lies.

A transformer's cross-attention keys and values then cost little more than reading their weights once, so they are
computed on every call and there is no cache of them to go stale.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from .launch import accumulates_in_half, cdiv, has_fast_dot, kernel, require

_ROWS, _COLUMNS, _DEPTH = 64, 128, 64
_FEW_ROWS = 1024


@kernel("rows")
def _grouped_linear(
    x, addresses, out, rows, width, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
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


def grouped_linear(x: Tensor, addresses: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    width, depth = weights[0].shape
    require(has_fast_dot(x.dtype) and not accumulates_in_half(x.dtype))
    require(depth % _DEPTH == 0 and width * depth < 2**31)
    require(all(weight.is_contiguous() and weight.data_ptr() % 16 == 0 for weight in weights))
    rows = x.numel() // depth
    require(x.shape[-1] == depth and rows <= _FEW_ROWS)
    out = x.new_empty((len(weights), *x.shape[:-1], width))
    _grouped_linear(
        (cdiv(rows, _ROWS), cdiv(width, _COLUMNS), len(weights)),
        x.contiguous(), addresses, out, rows, width, depth,
        ROWS=_ROWS, COLUMNS=_COLUMNS, DEPTH=_DEPTH, num_warps=4, num_stages=3,
    )  # fmt: skip
    return out.unbind()
