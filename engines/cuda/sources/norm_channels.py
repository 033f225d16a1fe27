"""Fuses a bias add, a norm over each pixel's channels and a SiLU, in channels last."""

import triton.language as tl

from .activate import sigmoid
from .declare import FLOATS, Float, Int, Tensor, Width, kernel, variants


@kernel(*(variants(T=FLOATS, ROWS=4096 >> power, COLUMNS=1 << power) for power in range(5, 12)))
def norm_channels(
    x: Tensor, bias: Tensor, gamma: Tensor, out: Tensor, rows: Int, channels: Width, has_bias: Int, has_gamma: Int,
    factor: Float, added: Float, least: Float, silu: Int, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside, at = (row < rows) & (column < channels), row * channels + column
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    value += tl.load(bias + column, (column < channels) & (has_bias != 0), 0.0).to(tl.float32)
    value *= (factor / tl.maximum(tl.sqrt(tl.sum(value * value, 1) + added), least))[:, None]
    value *= tl.load(gamma + column, (column < channels) & (has_gamma != 0), 1.0).to(tl.float32)
    if silu != 0:
        value *= sigmoid(value)
    tl.store(out + at, value, inside)
