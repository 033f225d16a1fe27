"""An activation, its gating factor and the concatenation after it, in one pass."""

import triton.language as tl
from torch import Tensor

from .launch import cdiv, kernel, require, rows_of

_COLUMNS = 1024


@kernel("tokens")
def _activate(
    before, before_image, before_token, x, x_image, x_token, factor, factor_image, factor_token, out, tokens,
    copied, width, GELU: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, image = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    out += (image * tokens + token) * (copied + width)
    part = tl.program_id(1) - tl.cdiv(copied, COLUMNS)
    if part < 0:
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        kept = tl.load(before + image * before_image + token * before_token + column, column < copied)
        tl.store(out + column, kept, column < copied)
    else:
        column = part * COLUMNS + tl.arange(0, COLUMNS)
        value = tl.load(x + image * x_image + token * x_token + column, column < width, 0.0).to(tl.float32)
        # Half of 1 + tanh(z) is the sigmoid of 2z.
        exponent = 1.5957691216057308 * (value + 0.044715 * value * value * value) if GELU else value
        value = tl.fdiv(value, 1.0 + tl.exp(-exponent))
        if GATED:
            value *= tl.load(factor + image * factor_image + token * factor_token + column, column < width, 0.0)
        tl.store(out + copied + column, value, column < width)


def activate(before: Tensor | None, x: Tensor, kind: str, factor: Tensor | None) -> Tensor:
    (images, tokens, width), copied = x.shape, 0 if before is None else before.shape[-1]
    require(images < 2**16 and x.numel() > 0 and (factor is None or factor.shape == x.shape))
    require(before is None or before.shape[:-1] == x.shape[:-1])
    rows, out = rows_of(x), x.new_empty((images, tokens, copied + width))
    _activate(
        (tokens, cdiv(copied, _COLUMNS) + cdiv(width, _COLUMNS), images),
        *(rows if before is None else rows_of(before)), *rows, *(rows if factor is None else rows_of(factor)),
        out, tokens, copied, width, GELU=kind == "gelu", GATED=factor is not None, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return out
