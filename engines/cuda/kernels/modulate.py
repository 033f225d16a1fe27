"""A gated residual sum and the modulated norm after it, in one pass over each token."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ..fused import Modulation, Update
from .launch import kernel, power_of_two, require, rows_of

_WIDEST = 8192


@triton.jit
def _channels(start, column, inside):
    return tl.load(start + column, inside, 0.0).to(tl.float32)


@kernel("tokens")
def _modulate(
    x, x_image, x_token, update, update_image, update_token, gate, gate_image, update_gamma, update_eps,
    gamma, eps, offset, scale, scale_image, shift, shift_image, total, out, tokens, width,
    UPDATES: tl.constexpr, UPDATE_NORM: tl.constexpr, MODULATES: tl.constexpr, CENTRED: tl.constexpr,
    GAMMA: tl.constexpr, SHIFTS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, image, column = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    inside, at = column < width, (image * tokens + token) * width + column
    value = _channels(x + image * x_image + token * x_token, column, inside)
    if UPDATES:
        term = _channels(update + image * update_image + token * update_token, column, inside)
        if UPDATE_NORM:
            term *= tl.rsqrt(tl.sum(term * term, 0) / width + update_eps) * _channels(update_gamma, column, inside)
        value += term * _channels(gate + image * gate_image, column, inside)
        tl.store(total + at, value, inside)
    if MODULATES:
        if CENTRED:
            value = tl.where(inside, value - tl.sum(value, 0) / width, 0.0)
        value *= tl.rsqrt(tl.sum(value * value, 0) / width + eps)
        if GAMMA:
            value *= _channels(gamma, column, inside)
        value *= offset + _channels(scale + image * scale_image, column, inside)
        if SHIFTS:
            value += _channels(shift + image * shift_image, column, inside)
        tl.store(out + at, value, inside)


def modulate(
    x: Tensor, update: Update | None, modulation: Modulation | None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    images, tokens, width = len(x), math.prod(x.shape[1:-1]), x.shape[-1]
    require(width <= _WIDEST and images < 2**16 and x.numel() > 0 and (not update or update.x.shape == x.shape))

    def per_image(vector: Tensor | None) -> tuple[Tensor, int]:
        if vector is None:
            return x, 0
        require(vector.shape[1:] == (*[1] * (x.ndim - 2), width) and len(vector) in (1, images))
        vector, stride, _ = rows_of(vector)
        return vector, stride if len(vector) > 1 else 0

    def per_channel(gamma: Tensor | None) -> Tensor:
        require(gamma is None or gamma.shape == (width,))
        return x if gamma is None else gamma.contiguous()

    term, norm = update or Update(x, None), modulation or Modulation(False, None, 0.0, 0.0, None, None)
    total = (out if out is not None and out.is_contiguous() else x.new_empty(x.shape)) if update else x
    normal, padded = x.new_empty(x.shape) if modulation else total, power_of_two(width)
    _modulate(
        (tokens, images, 1),
        *rows_of(x), *rows_of(term.x), *per_image(term.gate), per_channel(term.gamma), float(term.eps),
        per_channel(norm.gamma), float(norm.eps), float(norm.offset), *per_image(norm.scale), *per_image(norm.shift),
        total, normal, tokens, width,
        UPDATES=bool(update), UPDATE_NORM=term.gamma is not None, MODULATES=bool(modulation), CENTRED=norm.centred,
        GAMMA=norm.gamma is not None, SHIFTS=norm.shift is not None, WIDTH=padded, num_warps=max(1, padded // 512),
    )  # fmt: skip
    return total, normal
