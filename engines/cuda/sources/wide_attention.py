"""The softmax between the two GEMMs of attention with a large head dimension."""

import triton.language as tl

from .declare import HALF, Float, Floats, Tensor, Width, kernel, variants


@kernel(variants(T=HALF, KEYS=2048, num_warps=8), targets=(80,))
def softmax_rows(scores: Floats, out: Tensor, row_sums: Floats, keys: Width, scale: Float, KEYS: tl.constexpr):
    """Stores the unnormalised softmax and its row sums. Each row peaks at 1, since fp16 is imprecise near zero."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, KEYS)
    scores, out = scores + row * keys, out + row * keys
    maxima = tl.full((KEYS,), -float("inf"), tl.float32)
    for start in range(0, keys, KEYS):
        maxima = tl.maximum(maxima, tl.load(scores + start + lane, start + lane < keys, -float("inf")))
    row_max, row_sum = tl.max(maxima, 0), tl.zeros((KEYS,), tl.float32)
    for start in range(0, keys, KEYS):
        probs = tl.exp2((tl.load(scores + start + lane, start + lane < keys, -float("inf")) - row_max) * scale)
        tl.store(out + start + lane, probs, start + lane < keys)
        row_sum += probs
    tl.store(row_sums + row, tl.sum(row_sum, 0))
