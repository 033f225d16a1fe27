"""Unpacks GGUF's block formats. A value is `scale * q + offset`, computed in fp32 and rounded once.

A row of the tile is a group of 16 consecutive values, which share their scale and offset in every format. `group` is
the row's position inside its block, and `block` points to that block's first byte.
"""

import triton
import triton.language as tl

from .declare import FLOATS, Bytes, Int, Tensor, kernel, variants

_SMALL = {"Q8_0": 34, "Q4_0": 18, "Q4_1": 20, "Q5_0": 22, "Q5_1": 24, "IQ4_NL": 18}
_LARGE = {"Q2_K": 84, "Q3_K": 110, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "IQ4_XS": 136}


@triton.jit
def _half(at):
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _short(at):
    return tl.load(at.to(tl.pointer_type(tl.uint16))).to(tl.int32)


@triton.jit
def _byte(at):
    return tl.load(at).to(tl.int32)


@triton.jit
def _field(start, index, BITS: tl.constexpr, SPAN: tl.constexpr):
    """Reads entry `index` of a packed array.

    `SPAN` consecutive entries lie in as many bytes, and the next `SPAN` in the higher bits of those bytes.
    """
    PER_BYTE: tl.constexpr = 8 // BITS
    byte = _byte(start + index // (SPAN * PER_BYTE) * SPAN + index % SPAN)
    return (byte >> (index // SPAN % PER_BYTE * BITS)) & ((1 << BITS) - 1)


@triton.jit
def _fields(start, group, BITS: tl.constexpr, SPAN: tl.constexpr, ALIGNED: tl.constexpr = False):
    """Reads the 16 packed values of each group, which lie in 16 consecutive bytes. The packing is that of `_field`.

    They are loaded as one vector if they are `ALIGNED` to 16 bytes, and else in pairs.
    """
    PER_BYTE: tl.constexpr = 8 // BITS
    first = 16 * group
    start += first // (SPAN * PER_BYTE) * SPAN + first % SPAN
    words = tl.load(
        start.to(tl.pointer_type(tl.int32 if ALIGNED else tl.int16)) + tl.arange(0, 4 if ALIGNED else 8)[None, :]
    )
    words = words.to(tl.int32) >> (first // SPAN % PER_BYTE * BITS)
    if ALIGNED:
        words = tl.join(words, words >> 16).reshape(group.shape[0], 8)
    return tl.join(words, words >> 8).reshape(group.shape[0], 16) & ((1 << BITS) - 1)


@triton.jit
def _float(q):
    """Converts a small unsigned integer by writing it into the significand of 2**23, which is faster than a cast."""
    return (q | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def _non_linear(q):
    """Looks `q` up in IQ4's table of 16 levels, which are signed bytes."""
    low, high = tl.where(q < 4, 0xBFAD9881, 0xF6EADDCF), tl.where(q < 12, 0x26190D01, 0x71594535)
    return (tl.where(q < 8, low.to(tl.int32), high.to(tl.int32)) << (24 - 8 * (q & 3))) >> 24


@triton.jit
def _small_block(block, group, FORMAT: tl.constexpr):
    """Decodes a 32-value block: a scale, an optional offset, 32 optional fifth bits, and then the values."""
    HAS_OFFSET: tl.constexpr = FORMAT == "Q4_1" or FORMAT == "Q5_1"
    scale, values = _half(block), block + (4 if HAS_OFFSET else 2)
    if FORMAT == "Q8_0":
        q = (_fields(values, group, 8, 16) << 24) >> 24
    elif FORMAT == "Q5_0" or FORMAT == "Q5_1":
        fifth = (_short(values + 2 * group) >> tl.arange(0, 16)[None, :]) & 1
        q = (_fields(values + 4, group, 4, 16) | (fifth << 4)) - (0 if HAS_OFFSET else 16)
    elif FORMAT == "IQ4_NL":
        q = _non_linear(_fields(values, group, 4, 16))
    else:
        q = _fields(values, group, 4, 16) - (0 if HAS_OFFSET else 8)
    return scale * q + _half(block + 2) if HAS_OFFSET else scale * q


@triton.jit
def _large_block(block, group, FORMAT: tl.constexpr):
    """Decodes a 256-value super-block, whose groups of 16 or 32 have quantised scales of their own."""
    if FORMAT == "Q2_K":
        both = _byte(block + group)
        values = _half(block + 80) * (both & 15) * _fields(block + 16, group, 2, 32) - _half(block + 82) * (both >> 4)
    elif FORMAT == "Q3_K":
        scale = _field(block + 96, group, 4, 8) | (_field(block + 104, group, 2, 4) << 4)
        q = _fields(block + 32, group, 2, 32) | (_fields(block, group, 1, 32) << 2)
        values = _half(block + 108) * (scale - 32) * (q - 4)
    elif FORMAT == "Q6_K":
        q = _fields(block, group, 4, 64) | (_fields(block + 128, group, 2, 32) << 4)
        values = _half(block + 208) * ((_byte(block + 192 + group) << 24) >> 24) * (q - 32)
    elif FORMAT == "IQ4_XS":
        scale = _field(block + 4, group // 2, 4, 1) | (_field(block + 2, group // 2, 2, 1) << 4)
        values = _half(block) * (scale - 32) * _non_linear(_fields(block + 8, group, 4, 16))
    else:  # Q4_K and Q5_K keep eight 6-bit scales and minima in 12 bytes. The last four borrow their top bits.
        column = block + 4 + group // 2 % 4
        first, second, third = _byte(column), _byte(column + 4), _byte(column + 8)
        scale = tl.where(group < 8, first & 63, (third & 15) | (first >> 6 << 4))
        minimum = tl.where(group < 8, second & 63, (third >> 4) | (second >> 6 << 4))
        q = _fields(block + (48 if FORMAT == "Q5_K" else 16), group, 4, 32, True)
        if FORMAT == "Q5_K":
            q |= _fields(block + 16, group, 1, 32, True) << 4
        values = _half(block) * scale * _float(q) - _half(block + 2) * minimum
    return values


@kernel(
    *(variants(T=FLOATS, FORMAT=name, VALUES=32, BYTES=nbytes, ROWS=256) for name, nbytes in _SMALL.items()),
    *(variants(T=FLOATS, FORMAT=name, VALUES=256, BYTES=nbytes, ROWS=256) for name, nbytes in _LARGE.items()),
)
def dequantize(
    data: Bytes, out: Tensor, groups: Int,
    FORMAT: tl.constexpr, VALUES: tl.constexpr, BYTES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    PER_BLOCK: tl.constexpr = VALUES // 16
    first, row = tl.program_id(0) * ROWS, tl.arange(0, ROWS)[:, None]
    data += (first // PER_BLOCK).to(tl.int64) * BYTES
    block = data + tl.minimum(row // PER_BLOCK, (groups - first) // PER_BLOCK - 1) * BYTES
    if VALUES == 32:
        values = _small_block(block, row % PER_BLOCK, FORMAT)
    else:
        values = _large_block(block, row % PER_BLOCK, FORMAT)
    tl.store(out + first.to(tl.int64) * 16 + row * 16 + tl.arange(0, 16)[None, :], values, first + row < groups)
