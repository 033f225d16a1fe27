"""The RMSNorm of each head, the joining of text and image tokens and the rotary embedding, in one pass.

The result holds each token's heads side by side, so that attention's result needs no transposing.
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from ..fused import Heads
from .launch import cdiv, kernel, power_of_two, require

_HEADS, _WIDEST = 8, 256


@kernel("first", "tokens", "heads")
def _join_heads(
    x, x_image, x_token, x_head, gamma, eps, rotations, rotations_image, out, first, tokens, heads,
    NORM: tl.constexpr, ROTATES: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    token, image = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    head, lane = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, PADDED)[None, :]
    inside = (head < heads) & (lane < WIDTH)
    value = tl.load(x + image * x_image + token * x_token + head.to(tl.int64) * x_head + lane, inside, 0.0)
    value = value.to(tl.float32)
    if NORM:
        value *= tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None]
        value *= tl.load(gamma + lane, lane < WIDTH, 0.0).to(tl.float32)
    if ROTATES:
        pair = tl.arange(0, PADDED // 2)[None, :]
        matrix, present = (
            rotations + image * rotations_image + (first + token) * 2 * WIDTH + 4 * pair,
            pair < WIDTH // 2,
        )
        even, odd = tl.split(tl.reshape(value, (HEADS, PADDED // 2, 2)))
        upper = even * tl.load(matrix, present, 0.0) + odd * tl.load(matrix + 1, present, 0.0)
        lower = even * tl.load(matrix + 2, present, 0.0) + odd * tl.load(matrix + 3, present, 0.0)
        value = tl.reshape(tl.join(upper, lower), (HEADS, PADDED))
    tl.store(out + ((image * tokens + first + token) * heads + head) * WIDTH + lane, value, inside)


def join_heads(parts: Sequence[Heads], axis: int, rotations: Tensor | None) -> Tensor:
    views = [part.x.transpose(1, axis) for part in parts]
    (images, _, heads, width), tokens = views[0].shape, sum(view.shape[1] for view in views)
    require(all((len(view), *view.shape[2:]) == (images, heads, width) and view.numel() for view in views))
    require(images < 2**16 and width <= _WIDEST and all(p.gamma is None or p.gamma.shape == (width,) for p in parts))
    out = views[0].new_empty((images, tokens, heads, width))
    table, table_image, first = out, 0, 0
    if rotations is not None:
        table = rotations.transpose(1, axis).contiguous()
        require(len(table) in (1, images) and table.shape[1:] == (tokens, 1, width / 2, 2, 2))
        table_image = 2 * tokens * width if len(table) > 1 else 0
    for view, (_, gamma, eps) in zip(views, parts, strict=True):
        x = view if view.stride(3) == 1 else view.contiguous()
        _join_heads(
            (x.shape[1], cdiv(heads, _HEADS), images),
            x, *x.stride()[:3], x if gamma is None else gamma.contiguous(), float(eps), table, table_image, out,
            first, tokens, heads, NORM=gamma is not None, ROTATES=rotations is not None, WIDTH=width,
            PADDED=max(2, power_of_two(width)), HEADS=_HEADS,
        )  # fmt: skip
        first += x.shape[1]
    return out.transpose(1, axis)
