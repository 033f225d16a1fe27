"""Flash attention for RTX cards, which accumulates each tile of keys in fp16 and the tiles in fp32.

`prepare_keys` converts K and V to fp16. It subtracts the mean key, which changes no softmax, and scales each channel by
a power of two, which loses no bit. Both come from a sample of the tokens, so they are only a guess at the range. A tile
of queries that overflows in `attention_fp16` all the same, or whose scores are too large for fp16 to resolve, is
computed again from the original tensors by `attention_fp32`. That kernel also serves short contexts by itself.
"""

import triton
import triton.language as tl

from .declare import HALF, Bytes, Float, Floats, Halves, Int, Stride, Tensor, Width, kernel, variants
from .to_half import power_of_two_above

_SAMPLE, _LOG2_E = tl.constexpr(32), tl.constexpr(1.4426950408889634)
_LARGEST_KEY, _LARGEST_VALUE = tl.constexpr(16.0), tl.constexpr(64.0)
"""The targets to which a channel's largest sampled magnitude is scaled."""


@triton.jit
def _rows(x, token, stride, count, lane, width):
    return tl.load(x + token[:, None].to(tl.int64) * stride + lane, (token[:, None] < count) & (lane < width), 0.0)


@triton.jit
def _key_bias(mask, has_mask, token, keys):
    """Returns the additive mask in log2 units, with minus infinity past the last key."""
    bias = tl.load(mask + token, (token < keys) & (has_mask != 0), 0.0).to(tl.float32)
    return tl.where((token < keys) & (bias != -float("inf")), tl.maximum(bias, -1e38) * _LOG2_E, -float("inf"))


@triton.jit
def _is_kept(mask, has_mask, token, keys):
    """Returns which keys count. Padded or masked keys may hold anything, so they set no scale and become zeros."""
    return (_key_bias(mask, has_mask, token, keys) > -65504.0)[:, None]


@triton.jit
def _channel_scales(sample, largest):
    peak = tl.max(tl.abs(sample), 0)
    return tl.where(peak > 0, power_of_two_above(peak) / largest, 1.0)


@kernel(variants(T=HALF, PADDED=(64, 128, 256), TOKENS=256), targets=(80,))
def prepare_keys(
    k: Tensor, k_batch: Stride, k_head: Stride, k_token: Stride, v: Tensor, v_batch: Stride, v_head: Stride,
    v_token: Stride, mask: Tensor, mask_batch: Int, has_mask: Int, halves: Halves, scales: Floats,
    first: Int, heads: Int, keys: Int, padded_keys: Width, width: Width, PADDED: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Converts the heads from index `first` on, storing each one's K, V and key bias in `halves`, zero-padded."""
    slot, lane = tl.program_id(1).to(tl.int64), tl.arange(0, PADDED)[None, :]
    image, head = (first + slot) // heads, (first + slot) % heads
    k, v = k + image * k_batch + head * k_head, v + image * v_batch + head * v_head
    sampled = ((2 * tl.arange(0, _SAMPLE) + 1).to(tl.int64) * keys // (2 * _SAMPLE)).to(tl.int32)
    mask += image * mask_batch
    is_kept = _is_kept(mask, has_mask, sampled, keys)
    sample = tl.where(is_kept, _rows(k, sampled, k_token, keys, lane, width).to(tl.float32), 0.0)
    centre = tl.sum(sample, 0)[None, :] / tl.maximum(tl.sum(is_kept.to(tl.float32)), 1.0)
    spread = tl.where(is_kept, tl.abs(sample - centre), 0.0) + tl.abs(centre) / 256
    values = tl.where(is_kept, _rows(v, sampled, v_token, keys, lane, width).to(tl.float32), 0.0)
    k_scale, v_scale = _channel_scales(spread, _LARGEST_KEY)[None, :], _channel_scales(values, _LARGEST_VALUE)[None, :]
    if tl.program_id(0) == 0:
        tl.store(scales + slot * 2 * PADDED + lane, k_scale)
        tl.store(scales + (slot * 2 + 1) * PADDED + lane, v_scale)

    halves += slot * padded_keys * (2 * PADDED + 1)
    start, k_factor, v_factor = tl.program_id(0) * TOKENS, 1.0 / k_scale, 1.0 / v_scale
    for top in tl.range(start, tl.minimum(start + TOKENS, padded_keys), 32, num_stages=2):
        token = top + tl.arange(0, 32)
        is_kept = _is_kept(mask, has_mask, token, keys)
        at = halves + token[:, None].to(tl.int64) * (2 * PADDED) + lane
        tl.store(at, tl.where(is_kept, (_rows(k, token, k_token, keys, lane, width) - centre) * k_factor, 0.0))
        tl.store(at + PADDED, tl.where(is_kept, _rows(v, token, v_token, keys, lane, width) * v_factor, 0.0))
    token = start + tl.arange(0, TOKENS)
    bias = _key_bias(mask, has_mask, token, keys)
    tl.store(halves + padded_keys.to(tl.int64) * (2 * PADDED) + token, bias, token < padded_keys)


@triton.jit
def _accumulate(total, alpha, probs, values):
    return total * alpha[:, None] + tl.dot(probs, tl.load(values), out_dtype=tl.float16).to(tl.float32)


@triton.jit
def _attend(query, halves, padded_keys, KEYS: tl.constexpr, PARTS: tl.constexpr, MASKED: tl.constexpr):
    """Returns the softmax's row maximum and row sum, and the unnormalised output in `PARTS` slices of channels.

    Slicing the second GEMM shortens the life of its fp16 accumulator, which keeps the kernel within 255 registers.
    """
    QUERIES: tl.constexpr = query.shape[0]
    PADDED: tl.constexpr = query.shape[1]
    SLICE: tl.constexpr = PADDED // PARTS
    rows, biases = tl.arange(0, KEYS)[:, None] * (2 * PADDED), halves + padded_keys.to(tl.int64) * (2 * PADDED)
    row_max, row_sum = tl.full((QUERIES,), -65504.0, tl.float32), tl.zeros((QUERIES,), tl.float32)
    totals = (tl.zeros((QUERIES, SLICE), tl.float32),) * PARTS
    for start in range(0, padded_keys, KEYS):
        bias = tl.load(biases + start + tl.arange(0, KEYS))[None, :].broadcast_to(QUERIES, KEYS) if MASKED else None
        key = tl.load(halves + (rows + tl.arange(0, PADDED)[None, :]))
        score = tl.dot(query, key.T, bias, out_dtype=tl.float16).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(score, 1))
        probs, alpha = tl.exp2(score - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum, updated = new_max, row_sum * alpha + tl.sum(probs, 1), ()
        for part in tl.static_range(PARTS):
            values = halves + (PADDED + part * SLICE) + (rows + tl.arange(0, SLICE)[None, :])
            updated += (_accumulate(totals[part], alpha, probs.to(tl.float16), values),)
        totals = updated
        halves += KEYS * 2 * PADDED
    return row_max, row_sum, totals


@kernel(
    variants(T=HALF, PADDED=64, QUERIES=128, KEYS=64, PARTS=1, MASKED=False, num_warps=4, num_stages=3),
    variants(T=HALF, PADDED=64, QUERIES=128, KEYS=64, PARTS=4, MASKED=True, num_warps=4, num_stages=3),
    variants(T=HALF, PADDED=128, QUERIES=128, KEYS=32, PARTS=2, MASKED=(False, True), num_warps=4, num_stages=3),
    variants(T=HALF, PADDED=256, QUERIES=64, KEYS=32, PARTS=4, MASKED=(False, True), num_warps=4, num_stages=2),
    targets=(80,),
)
def attention_fp16(
    q: Tensor, q_batch: Stride, q_head: Stride, q_token: Stride, halves: Halves, scales: Floats, out: Tensor,
    is_done: Bytes, first: Int, heads: Int, group: Int, queries: Int, keys: Int, padded_keys: Width, width: Width,
    scale: Float, largest_score: Float,
    PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, PARTS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Computes attention for the query heads from index `first` on. Each `group` of them shares a KV head.

    It marks in `is_done` each query whose result is finite and whose largest score is within `largest_score`.
    """
    number, slot = first.to(tl.int64) + tl.program_id(1), (tl.program_id(1) // group).to(tl.int64)
    image, head, lane = number // heads, number % heads, tl.arange(0, PADDED)[None, :]
    row = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    query = _rows(q + image * q_batch + head * q_head, row, q_token, queries, lane, width)
    query = (query * (tl.load(scales + slot * 2 * PADDED + lane) * scale)).to(tl.float16)
    row_max, row_sum, totals = _attend(
        query, halves + slot * padded_keys * (2 * PADDED + 1), padded_keys, KEYS, PARTS, MASKED
    )
    if not MASKED:
        # Each key of the padding scored 0. So do the sampled keys on average, so this cannot cancel the whole sum.
        row_sum -= (padded_keys - keys) * tl.exp2(-row_max)

    out += ((image * queries + row[:, None]) * heads + head) * width
    checksum = row_sum
    for part in tl.static_range(PARTS):
        checksum += tl.sum(totals[part], 1)
        column = (part * (PADDED // PARTS) + tl.arange(0, PADDED // PARTS))[None, :]
        result = totals[part] * (1.0 / row_sum)[:, None] * tl.load(scales + (slot * 2 + 1) * PADDED + column)
        tl.store(out + column, result, (row[:, None] < queries) & (column < width))
    is_sound = (tl.abs(checksum) < float("inf")) & (tl.abs(row_max) <= largest_score)
    tl.store(is_done + number * queries + row, is_sound, row < queries)


@kernel(variants(T=HALF, PADDED=(64, 128, 256), QUERIES=64, KEYS=32, num_warps=4, num_stages=2), targets=(80,))
def attention_fp32(
    q: Tensor, q_batch: Stride, q_head: Stride, q_token: Stride, k: Tensor, k_batch: Stride, k_head: Stride,
    k_token: Stride, v: Tensor, v_batch: Stride, v_head: Stride, v_token: Stride, mask: Tensor, mask_batch: Int,
    has_mask: Int, out: Tensor, is_done: Bytes, is_retry: Int, heads: Int, group: Int, queries: Int, keys: Int,
    width: Width, scale: Float, PADDED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Computes attention with fp32 accumulation. A retry skips finished tiles. A fully masked row gives zeros."""
    image, head, lane = tl.program_id(2).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, PADDED)[None, :]
    row = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    if is_retry:  # noqa: SIM102
        if tl.min(tl.load(is_done + (image * heads + head) * queries + row, row < queries, 1), 0):
            return
    query = _rows(q + image * q_batch + head * q_head, row, q_token, queries, lane, width)
    k, v = k + image * k_batch + head // group * k_head, v + image * v_batch + head // group * v_head
    row_max, row_sum = tl.full((QUERIES,), -3e38, tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, PADDED), tl.float32)
    for start in range(0, keys, KEYS):
        token = start + tl.arange(0, KEYS)
        score = tl.dot(query, _rows(k, token, k_token, keys, lane, width).T) * scale
        score += _key_bias(mask + image * mask_batch, has_mask, token, keys)[None, :]
        new_max = tl.maximum(row_max, tl.max(score, 1))
        probs, alpha = tl.exp2(score - new_max[:, None]), tl.exp2(row_max - new_max)
        total = tl.dot(probs.to(query.dtype), _rows(v, token, v_token, keys, lane, width), total * alpha[:, None])
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(probs, 1)
    out += ((image * queries + row[:, None]) * heads + head) * width
    tl.store(
        out + lane,
        total * tl.where(row_sum == 0, 0.0, 1.0 / row_sum)[:, None],
        (row[:, None] < queries) & (lane < width),
    )
