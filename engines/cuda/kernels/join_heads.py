"""Fuses the per-head RMSNorm, the concatenation of text and image tokens, and RoPE.

The result is laid out as (batch, tokens, heads, head_dim), so that attention's output needs no transpose.
"""

from collections.abc import Sequence

from torch import Tensor

from ..fused import Heads
from .launch import Kernel, cdiv, power_of_two, require

_HEADS, _MAX_HEAD_DIM = 8, 256
_join_heads = Kernel("join_heads")


def join_heads(parts: Sequence[Heads], axis: int, rotations: Tensor | None) -> Tensor:
    views = [part.x.transpose(1, axis) for part in parts]
    (images, _, heads, head_dim), tokens = views[0].shape, sum(view.shape[1] for view in views)
    require(
        all((len(view), *view.shape[2:]) == (images, heads, head_dim) and view.numel() for view in views),
        "the parts are empty or differ in shape",
    )
    require(images < 2**16, "the batch is too large for the grid")
    require(head_dim <= _MAX_HEAD_DIM, "the head dimension is too large")
    require(all(p.gamma is None or p.gamma.shape == (head_dim,) for p in parts), "the norm's weight has another shape")
    out = views[0].new_empty((images, tokens, heads, head_dim))
    table, table_image, first = out, 0, 0
    if rotations is not None:
        table = (rotations if rotations.dtype == out.dtype else rotations.float()).transpose(1, axis).contiguous()
        require(
            len(table) in (1, images) and table.shape[1:] == (tokens, 1, head_dim / 2, 2, 2),
            "the RoPE table has another shape",
        )
        table_image = 2 * tokens * head_dim if len(table) > 1 else 0
    for view, (_, gamma, eps) in zip(views, parts, strict=True):
        x = view if view.stride(3) == 1 else view.contiguous()
        _join_heads(
            (x.shape[1], cdiv(heads, _HEADS), images),
            x, *x.stride()[:3], x if gamma is None else gamma.contiguous(), int(gamma is not None), float(eps),
            table, table_image, out, first, tokens, heads, head_dim,
            ROTATES=rotations is not None, PADDED=max(32, power_of_two(head_dim)), HEADS=_HEADS,
        )  # fmt: skip
        first += x.shape[1]
    return out.transpose(1, axis)
