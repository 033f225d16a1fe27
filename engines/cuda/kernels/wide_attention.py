"""Attention with wide heads as two of cuBLAS's matrix multiplications, for some queries at a time.

A tile of such heads does not fit in a multiprocessor, so torch's fused kernel runs at a fifth of the card's rate.
"""

import itertools
import math

import torch
from torch import Tensor

from .launch import Kernel, accumulates_in_half, has_fast_dot, require

_KEYS, _QUERIES = 2048, 1024
_MOST_KEYS = 1 << 16
"""The scores and shares of a step then take 384 MiB."""
_shares = Kernel("shares")


def wide_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    batch, heads, _, width = q.shape
    keys, factor = k.shape[2], (width**-0.5 if scale is None else scale) * math.log2(math.e)
    require(has_wide_results(q.dtype) and factor > 0)
    require(k.shape == v.shape == (batch, heads, keys, width) and _QUERIES < keys <= _MOST_KEYS and keys % 8 == 0)
    out = q.new_empty(q.shape)
    for head in itertools.product(range(batch), range(heads)):
        for queries, result in zip(q[head].split(_QUERIES), out[head].split(_QUERIES), strict=True):
            shares, masses = q.new_empty((len(queries), keys)), q.new_empty((len(queries), 1), dtype=torch.float32)
            grid = len(queries), 1, 1
            _shares(grid, _wide(queries, k[head].T), shares, masses, keys, factor, KEYS=_KEYS, num_warps=8)
            torch.div(_wide(shares, v[head]), masses, out=result)
    return out


def has_wide_results(dtype: torch.dtype) -> bool:
    """Whether torch can multiply such matrices into float32 on the tensor cores."""
    return torch.__version__ >= "2.8" and has_fast_dot(dtype) and not accumulates_in_half(dtype)


def _wide(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32)
