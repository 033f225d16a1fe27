"""Fuses RoPE with the preceding RMSNorm, which is over each head or over all of a token's heads."""

from collections.abc import Sequence

from torch import Tensor

from .launch import Kernel, power_of_two, require

MAX_HEAD_DIM = 128
_rotate = Kernel("rotate")


def rotate(x: Tensor, gamma: Tensor, eps: float, shape: Sequence[int], rotations: Tensor, in_halves: bool) -> Tensor:
    view = (x if x.stride(-1) == 1 else x.contiguous()).reshape(shape)
    (images, tokens, heads, head_dim), pairs = view.shape, rotations.shape[3]
    require(x.shape in (view.shape, (images, tokens, heads * head_dim)), "the input does not split into these heads")
    require(gamma.shape == x.shape[-1:], "the norm's weight has another shape")
    require(images < 2**16, "the batch is too large for the grid")
    require(x.numel() > 0, "the input is empty")
    require(2 * pairs <= head_dim <= MAX_HEAD_DIM, "the head dimension is too large, or smaller than the RoPE table")
    table = (rotations if rotations.dtype == x.dtype else rotations.float()).contiguous()
    require(
        all(size in (1, full) for size, full in zip(table.shape[:3], view.shape, strict=False)),
        "the RoPE table has another shape",
    )
    table, out = table.expand(images, tokens, heads, pairs, 2, 2), x.new_empty(view.shape)
    _rotate(
        (tokens, images, 1),
        view, *view.stride()[:3], gamma.contiguous(), head_dim if x.ndim == 3 else 0, float(eps),
        table, *table.stride()[:3], out, tokens, heads, head_dim, pairs,
        IN_HALVES=in_halves, PADDED=max(64, power_of_two(head_dim)),
    )  # fmt: skip
    return out
