"""An activation, its gating factor and the concatenation after it, in one pass."""

from torch import Tensor

from .launch import Kernel, cdiv, require, rows_of

_COLUMNS = 1024
_activate = Kernel("activate")


def activate(before: Tensor | None, x: Tensor, kind: str, factor: Tensor | None) -> Tensor:
    if x.ndim == 2:
        return activate(None, x[None], kind, None if factor is None else factor[None])[0]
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
