"""Launches flash attention, with grouped-query attention and an optional key mask."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from . import launch
from .launch import Kernel, cdiv, has_fast_dot, heads_of, power_of_two, require
from .long_attention import long_attention

MAX_HEAD_DIM = 256
FEW_KEYS = 256
"""The key count up to which converting K and V costs more than fp16 accumulation saves."""

_TILES = {64: (128, 64, (1, 4), 3), 128: (128, 32, (2, 2), 3), 256: (64, 32, (4, 4), 2)}
"""Maps a padded head dimension to (queries per tile, keys per tile, `PARTS` unmasked and masked, stages)."""
_LARGEST_SCORE = {torch.float16: 64.0, torch.bfloat16: 256.0}
"""The largest score, in log2 units, that fp16 resolves well enough. A tile with a larger one is recomputed."""
_TOKENS = 256
_prepare_keys, _in_fp16, _in_fp32 = Kernel("prepare_keys"), Kernel("attention_fp16"), Kernel("attention_fp32")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    mask: Tensor | None = None,
    *,
    kernel: Literal["fp16", "fp32", "hopper"] = "fp16",
) -> Tensor:
    (batch, heads, queries, head_dim), (_, key_heads, keys, _) = q.shape, k.shape
    require(k.shape == v.shape == (batch, key_heads, keys, head_dim), "the shapes of Q, K and V do not match")
    require(k.numel() > 0, "the input is empty")
    require(heads % key_heads == 0, "the query heads are not a multiple of the KV heads")
    if kernel == "hopper":
        require(mask is None, "the Hopper kernel takes no mask")
        return long_attention(q, k, v, scale)
    require(has_fast_dot(q.dtype), "fp16 or bf16 tensor cores (Ampere or newer) are required")
    require(head_dim <= MAX_HEAD_DIM, "the head dimension is too large")
    require(batch * heads < 2**16, "the batch is too large for the grid")
    out, padded = q.new_empty((batch, queries, heads, head_dim)), padded_head(head_dim)
    factor = (head_dim**-0.5 if scale is None else scale) * math.log2(math.e)
    query, sources = heads_of(q), (*heads_of(k), *heads_of(v), *_key_mask(mask, k))
    is_retry = kernel == "fp16" and keys > FEW_KEYS
    is_done = _accumulate_in_fp16(query, sources, out, factor) if is_retry else out.view(torch.uint8)
    _in_fp32(
        (cdiv(queries, 64), heads, batch),
        *query, *sources, out, is_done, int(is_retry), heads, heads // key_heads, queries, keys, head_dim, factor,
        PADDED=padded, QUERIES=64, KEYS=32, num_warps=4, num_stages=2,
    )  # fmt: skip
    return out.transpose(1, 2)


def padded_head(head_dim: int) -> int:
    return max(64, power_of_two(head_dim))


def _accumulate_in_fp16(query: tuple[Any, ...], sources: tuple[Any, ...], out: Tensor, factor: float) -> Tensor:
    """Fills `out`, a few heads at a time to bound the scratch memory. Returns a flag for each row that is valid."""
    (batch, queries, heads, head_dim), (_, key_heads, keys, _) = out.shape, sources[0].shape
    padded, is_masked = padded_head(head_dim), bool(sources[-1])
    rows, columns, parts, stages = _TILES[padded]
    group, padded_keys, total = heads // key_heads, columns * cdiv(keys, columns), batch * key_heads
    per_head = padded_keys * (2 * padded + 1)
    step = cdiv(total, cdiv(2 * total * per_head, launch.SCRATCH))
    halves = out.new_empty((step, per_head), dtype=torch.float16)
    scales = out.new_empty((step, 2, padded), dtype=torch.float32)
    is_done = out.new_empty((batch, heads, queries), dtype=torch.uint8)
    for first in range(0, total, step):
        count = min(step, total - first)
        _prepare_keys(
            (cdiv(padded_keys, _TOKENS), count, 1),
            *sources, halves, scales, first, key_heads, keys, padded_keys, head_dim, PADDED=padded, TOKENS=_TOKENS,
        )  # fmt: skip
        _in_fp16(
            (cdiv(queries, rows), count * group, 1),
            *query, halves, scales, out, is_done, first * group, heads, group, queries, keys, padded_keys, head_dim,
            factor, _LARGEST_SCORE[out.dtype], PADDED=padded, QUERIES=rows, KEYS=columns, PARTS=parts[is_masked],
            MASKED=is_masked, num_warps=4, num_stages=stages,
        )  # fmt: skip
    return is_done


def _key_mask(mask: Tensor | None, k: Tensor) -> tuple[Tensor, int, int]:
    """Returns the additive mask, its batch stride, and a flag for whether there is a mask."""
    if mask is None:
        return k, 0, 0
    require(mask.shape in ((1, 1, 1, k.shape[2]), (len(k), 1, 1, k.shape[2])), "the mask is not a key mask")
    require(mask.dtype in (torch.bool, k.dtype), "the mask's dtype is neither bool nor that of K")
    mask = (mask.to(k.dtype).log() if mask.dtype == torch.bool else mask).contiguous()
    return mask, mask.stride(0) * (len(mask) > 1), 1
