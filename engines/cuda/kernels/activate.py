"""Fuses an activation, its gate multiply and the following concatenation."""

from torch import Tensor

from .launch import Kernel, cdiv, require, rows_of

_COLUMNS = 1024
_activate = Kernel("activate")


def activate(before: Tensor | None, x: Tensor, kind: str, factor: Tensor | None, out: Tensor | None = None) -> Tensor:
    if x.ndim == 2:
        return activate(None, x[None], kind, _batched(factor), _batched(out))[0]
    (images, tokens, width), copied = x.shape, 0 if before is None else before.shape[-1]
    require(images < 2**16, "the batch is too large for the grid")
    require(x.numel() > 0, "the input is empty")
    require(factor is None or factor.shape == x.shape, "the gate's shape differs from the input's")
    require(before is None or before.shape[:-1] == x.shape[:-1], "the concatenated tensors differ in shape")
    rows, shape = rows_of(x), (images, tokens, copied + width)
    written = rows_of(out if out is not None and out.shape == shape else x.new_empty(shape))
    _activate(
        (tokens, cdiv(copied, _COLUMNS) + cdiv(width, _COLUMNS), images),
        *(rows if before is None else rows_of(before)), *rows, *(rows if factor is None else rows_of(factor)),
        *written, copied, width, GELU=kind == "gelu", GATED=factor is not None, COLUMNS=_COLUMNS,
    )  # fmt: skip
    return written[0]


def _batched(x: Tensor | None) -> Tensor | None:
    return None if x is None else x[None]
