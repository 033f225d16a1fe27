"""Attention over a picture's many tokens on a Hopper, whose tensor cores torch's flash attention leaves half idle.

cuDNN's is faster still on large pictures, but makes a plan for each new size, which a queue seldom earns back.
"""

import math

from torch import Tensor

from . import launch
from .launch import HALF, Kernel, Tiles, cdiv, require

_TILES = {64: (64, 128, 4, 2), 128: (64, 64, 4, 3)}
"""For each width of a head: the queries and keys of a tile, the warps and the stages."""
_long_attention = Kernel("long_attention")


def long_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    batch, heads, queries, width = q.shape
    require(launch.hopper_cores() > 0 and q.dtype in HALF and width in _TILES and (scale is None or scale > 0))
    require(k.shape == v.shape == (batch, heads, k.shape[2], width) and batch < 2**16 and q.numel() > 0)
    require(all(map(_can_be_described, (q, k, v))))

    rows, columns, warps, stages = _TILES[width]
    out = q.new_empty((batch, queries, heads, width)).transpose(1, 2)
    _long_attention(
        (cdiv(queries, rows), heads, batch),
        *(Tiles(x, x.shape, x.stride()) for x in (q, k, v, out)),
        k.shape[2], (width**-0.5 if scale is None else scale) * math.log2(math.e),
        WIDTH=width, QUERIES=rows, KEYS=columns, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def _can_be_described(x: Tensor) -> bool:
    return x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(step > 0 and step % 8 == 0 for step in x.stride()[:3])
