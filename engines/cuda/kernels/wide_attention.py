"""Attention with a large head dimension, as two cuBLAS GEMMs and a softmax for each chunk of queries.

A tile of such heads does not fit in one SM, so torch's fused kernel reaches a fifth of the GPU's throughput.
"""

import itertools
import math

import torch
from torch import Tensor

from .launch import Kernel, accumulates_in_half, has_fast_dot, require

_KEYS, _QUERIES = 2048, 1024
_MAX_KEYS = 1 << 16
"""The key count at which one chunk's scores and probabilities take 384 MiB."""
_softmax_rows = Kernel("softmax_rows")


def wide_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    batch, heads, _, head_dim = q.shape
    keys, factor = k.shape[2], (head_dim**-0.5 if scale is None else scale) * math.log2(math.e)
    require(has_wide_results(q.dtype), "half-precision GEMMs with fp32 output are unavailable")
    require(factor > 0, "the scale is not positive")
    require(k.shape == v.shape == (batch, heads, keys, head_dim), "the shapes of Q, K and V do not match")
    require(_QUERIES < keys <= _MAX_KEYS, "there are too few or too many keys")
    require(keys % 8 == 0, "the keys are not a multiple of 8")
    out = q.new_empty(q.shape)
    for head in itertools.product(range(batch), range(heads)):
        for queries, result in zip(q[head].split(_QUERIES), out[head].split(_QUERIES), strict=True):
            probs, row_sums = q.new_empty((len(queries), keys)), q.new_empty((len(queries), 1), dtype=torch.float32)
            grid = len(queries), 1, 1
            _softmax_rows(grid, _mm_fp32(queries, k[head].T), probs, row_sums, keys, factor, KEYS=_KEYS, num_warps=8)
            torch.div(_mm_fp32(probs, v[head]), row_sums, out=result)
    return out


def has_wide_results(dtype: torch.dtype) -> bool:
    """Returns whether `torch.mm` can multiply this dtype on the tensor cores with an fp32 output."""
    return torch.__version__ >= "2.8" and has_fast_dot(dtype) and not accumulates_in_half(dtype)


def _mm_fp32(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32)
