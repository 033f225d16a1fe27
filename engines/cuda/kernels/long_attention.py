"""Attention over a picture's many tokens on a Hopper, whose tensor cores torch's flash attention leaves half idle.

cuDNN's is faster still on large pictures, but makes a plan for each new size, which a queue seldom earns back.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from . import launch
from .launch import HALF, cdiv, kernel, require

_TILES = {64: (64, 128, 4, 2), 128: (64, 64, 4, 3)}
"""For each width of a head: the queries and keys of a tile, the warps and the stages."""


@triton.jit
def _attend(query, k, v, image, head, start, keys, scale, peak, mass, total, KEYS: tl.constexpr, LAST: tl.constexpr):
    score = tl.dot(query, k.load([image, head, start, 0]).reshape(KEYS, query.shape[1]).T)
    if LAST:
        score = tl.where(start + tl.arange(0, KEYS)[None, :] < keys, score, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(score, 1) * scale)
    share, fade = tl.exp2(score * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    value = v.load([image, head, start, 0]).reshape(KEYS, query.shape[1])
    return new_peak, mass * fade + tl.sum(share, 1), tl.dot(share.to(value.dtype), value, total * fade[:, None])


@kernel("keys")
def _long_attention(q, k, v, out, keys, scale, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    top, head, image = tl.program_id(0) * QUERIES, tl.program_id(1), tl.program_id(2)
    query = q.load([image, head, top, 0]).reshape(QUERIES, WIDTH)
    peak = tl.full((QUERIES,), -float("inf"), tl.float32)
    mass = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, WIDTH), tl.float32)
    whole = keys // KEYS * KEYS
    for start in tl.range(0, whole, KEYS):
        peak, mass, total = _attend(query, k, v, image, head, start, keys, scale, peak, mass, total, KEYS, False)
    if whole < keys:
        peak, mass, total = _attend(query, k, v, image, head, whole, keys, scale, peak, mass, total, KEYS, True)
    out.store([image, head, top, 0], (total * (1.0 / mass)[:, None]).to(out.dtype).reshape(1, 1, QUERIES, WIDTH))


def long_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    batch, heads, queries, width = q.shape
    require(launch.hopper_cores() > 0 and q.dtype in HALF and width in _TILES and (scale is None or scale > 0))
    require(k.shape == v.shape == (batch, heads, k.shape[2], width) and batch < 2**16 and q.numel() > 0)
    require(all(map(_can_be_described, (q, k, v))))
    from triton.tools.tensor_descriptor import TensorDescriptor  # New in Triton 3.4, and other cards do not need it.

    rows, columns, warps, stages = _TILES[width]
    out = q.new_empty((batch, queries, heads, width)).transpose(1, 2)
    tiled = zip((q, k, v, out), (rows, columns, columns, rows), strict=True)
    _long_attention(
        (cdiv(queries, rows), heads, batch),
        *(TensorDescriptor(x, list(x.shape), list(x.stride()), [1, 1, tokens, width]) for x, tokens in tiled),
        k.shape[2], (width**-0.5 if scale is None else scale) * math.log2(math.e),
        WIDTH=width, QUERIES=rows, KEYS=columns, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out


def _can_be_described(x: Tensor) -> bool:
    return x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(step > 0 and step % 8 == 0 for step in x.stride()[:3])
