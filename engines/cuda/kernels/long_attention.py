"""Long-sequence attention for Hopper, whose tensor cores torch's flash attention leaves half idle.

cuDNN's attention is faster still on large images, but builds a plan for each new size, which a queue seldom amortises.
"""

import math

from torch import Tensor

from . import launch
from .launch import HALF, Kernel, Tiles, cdiv, require

_TILES = {64: (64, 128, 4, 2), 128: (64, 64, 4, 3)}
"""Maps a head dimension to (queries per tile, keys per tile, warps, stages)."""
_long_attention = Kernel("long_attention")


def long_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    batch, heads, queries, head_dim = q.shape
    require(launch.hopper_sms() > 0, "the GPU is not a Hopper")
    require(q.dtype in HALF, "the dtype is not fp16 or bf16")
    require(head_dim in _TILES, "there is no variant for this head dimension")
    require(scale is None or scale > 0, "the scale is not positive")
    require(k.shape == v.shape == (batch, heads, k.shape[2], head_dim), "the shapes of Q, K and V do not match")
    require(batch < 2**16, "the batch is too large for the grid")
    require(q.numel() > 0, "the input is empty")
    require(all(map(_fits_tma, (q, k, v))), "the strides or the alignment do not suit TMA")

    rows, columns, warps, stages = _TILES[head_dim]
    out = q.new_empty((batch, queries, heads, head_dim)).transpose(1, 2)
    _long_attention(
        (cdiv(queries, rows), heads, batch),
        *(Tiles(x, x.shape, x.stride()) for x in (q, k, v, out)),
        k.shape[2], (head_dim**-0.5 if scale is None else scale) * math.log2(math.e),
        HEAD_DIM=head_dim, QUERIES=rows, KEYS=columns, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def _fits_tma(x: Tensor) -> bool:
    return x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(step > 0 and step % 8 == 0 for step in x.stride()[:3])
