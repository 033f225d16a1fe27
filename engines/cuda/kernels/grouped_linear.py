"""Many products of one short input in one launch, reading each weight where it lies.

A transformer's cross-attention keys and values then cost little more than reading their weights once, so they are
computed on every call and there is no cache of them to go stale.
"""

from collections.abc import Sequence

from torch import Tensor

from .launch import Kernel, accumulates_in_half, cdiv, has_fast_dot, require

_ROWS, _COLUMNS, _DEPTH = 64, 128, 64
_FEW_ROWS = 1024
_grouped_linear = Kernel("grouped_linear")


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
