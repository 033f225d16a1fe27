"""Fuses a gate `sigmoid(x) - offset` with its multiplication by `x + residual`."""

import triton.language as tl

from .activate import sigmoid
from .declare import FLOATS, Float, Stride, Tensor, kernel, variants


@kernel(variants(T=FLOATS, BLOCK=1024))
def sigmoid_gate(
    x: Tensor, residual: Tensor, gates: Tensor, out: Tensor, count: Stride, offset: Float, BLOCK: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count, 0.0).to(tl.float32)
    gate = sigmoid(value) - offset
    tl.store(gates + at, gate, at < count)
    tl.store(out + at, (value + tl.load(residual + at, at < count, 0.0)) * gate, at < count)
