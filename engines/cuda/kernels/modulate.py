"""Fuses a gated residual add and the following modulated norm (adaLN)."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..fused import Modulation, Update
from .launch import Kernel, power_of_two, require, rows_of

_MAX_CHANNELS = 8192
_modulate = Kernel("modulate")


def modulate(
    x: Tensor, update: Update | None, modulation: Modulation | None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    images, tokens, width = len(x), math.prod(x.shape[1:-1]), x.shape[-1]
    require(width <= _MAX_CHANNELS, "there are too many channels")
    require(images < 2**16, "the batch is too large for the grid")
    require(x.numel() > 0, "the input is empty")
    require(not update or update.x.shape == x.shape, "the update's shape differs from the input's")

    def per_image(vector: Tensor | None) -> tuple[Tensor, int]:
        if vector is None:
            return x, 0
        require(
            vector.shape[1:] == (*[1] * (x.ndim - 2), width) and len(vector) in (1, images),
            "a gate, scale or shift is not one vector per image",
        )
        vector, stride, _ = rows_of(vector)
        return vector, stride if len(vector) > 1 else 0

    def per_channel(gamma: Tensor | None) -> Tensor:
        require(gamma is None or gamma.shape == (width,), "the norm's weight has another shape")
        return x if gamma is None else gamma.contiguous()

    term, norm = update or Update(x, None), modulation or Modulation(False, None, 0.0, 0.0, None, None)
    out = out if out is not None and out.is_contiguous() else x.new_empty(x.shape)
    total, normal = out if update else x, x.new_empty(x.shape) if update and modulation else out
    padded = max(512, power_of_two(width))
    _modulate(
        (tokens, images, 1),
        *rows_of(x), *rows_of(term.x), *per_image(term.gate), per_channel(term.gamma), float(term.eps),
        per_channel(norm.gamma), float(norm.eps), float(norm.offset), *per_image(norm.scale), *per_image(norm.shift),
        total, normal, tokens, width,
        int(term.gamma is not None), int(norm.centred), int(norm.gamma is not None), int(norm.shift is not None),
        UPDATES=bool(update), MODULATES=bool(modulation), WIDTH=padded, num_warps=padded // 512,
    )  # fmt: skip
    return total, normal


def modulate_slices(x: Tensor, slices: Sequence[tuple[slice, Update | None, Modulation | None]]) -> Tensor:
    """Launches `modulate` once per slice. The slices must cover each row exactly once."""
    spans = sorted(rows.indices(len(x)) for rows, *_ in slices)
    require(all(start <= stop and step == 1 for start, stop, step in spans), "a slice is reversed or strided")
    require(
        [start for start, *_ in spans] + [len(x)] == [0] + [stop for _, stop, _ in spans],
        "the slices do not cover each row exactly once",
    )
    out = x.new_empty(x.shape)
    for rows, update, norm in slices:
        update = update and Update(update.x[None], update.gate[None, None])
        norm = norm and norm._replace(scale=norm.scale[None, None], shift=norm.shift[None, None])
        modulate(x[None, rows], update, norm, out[None, rows])
    return out
