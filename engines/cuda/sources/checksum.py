"""A multilinear hash of spans of memory: the sum, modulo 2**64, of each 32-bit word times a key for its position.

The keys are odd, so a change to one word always shows. Other changes cancel with a probability of about 2**-32.
"""

import triton
import triton.language as tl

from .declare import Addresses, kernel, variants


@triton.jit
def _key(position):
    """Returns a pseudo-random odd number, using the finalizer of MurmurHash3."""
    x = position.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return (x ^ (x >> 16)) | 1


@triton.jit
def _hash(words, count, BLOCK: tl.constexpr):
    """Hashes this program's part of `count` words. The programs of one span take its blocks round-robin."""
    lane = tl.arange(0, BLOCK)
    lane_key, total = _key(lane + 1), tl.zeros((BLOCK,), tl.uint64)
    for block in tl.range(tl.program_id(0), tl.cdiv(count, BLOCK).to(tl.int32), tl.num_programs(0), num_stages=3):
        at = tl.cast(block, tl.int64) * BLOCK + lane
        key = lane_key * _key(tl.cast(block + BLOCK + 1, tl.int32))
        total += tl.load(words + at, at < count, 0).to(tl.uint64) * key.to(tl.uint64)
    return tl.sum(total, 0)


@kernel(variants(BLOCK=2048))
def checksum(addresses: Addresses, digests: Addresses, BLOCK: tl.constexpr):
    address, nbytes = tl.load(addresses + 2 * tl.program_id(1)), tl.load(addresses + 2 * tl.program_id(1) + 1)
    if (address | nbytes) % 16 == 0:
        digest = _hash(tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16), nbytes // 16 * 4, BLOCK)
    else:
        digest = _hash(address.to(tl.pointer_type(tl.uint8)), nbytes, BLOCK // 8)
    tl.store(digests + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), digest.to(tl.int64))
