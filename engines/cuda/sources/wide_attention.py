"""The softmax between the two matrix multiplications of attention with wide heads."""

import triton.language as tl

from .declare import HALF, Float, Floats, Tensor, Width, kernel, variants


@kernel(variants(T=HALF, KEYS=2048, num_warps=8), targets=(80,))
def shares(scores: Floats, out: Tensor, masses: Floats, keys: Width, scale: Float, KEYS: tl.constexpr):
    """A row's greatest share is 1, because fp16 would lose the digits of small ones. Its mass is their sum."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, KEYS)
    scores, out = scores + row * keys, out + row * keys
    peaks = tl.full((KEYS,), -float("inf"), tl.float32)
    for start in range(0, keys, KEYS):
        peaks = tl.maximum(peaks, tl.load(scores + start + lane, start + lane < keys, -float("inf")))
    peak, mass = tl.max(peaks, 0), tl.zeros((KEYS,), tl.float32)
    for start in range(0, keys, KEYS):
        share = tl.exp2((tl.load(scores + start + lane, start + lane < keys, -float("inf")) - peak) * scale)
        tl.store(out + start + lane, share, start + lane < keys)
        mass += share
    tl.store(masses + row, tl.sum(mass, 0))
