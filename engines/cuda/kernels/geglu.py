"""GEGLU: the first half of each row times the exact GELU of the second."""

from torch import Tensor

from .launch import Kernel, cdiv, require

_COLUMNS = 1024
_geglu = Kernel("geglu")


def geglu(x: Tensor) -> Tensor:
    width = x.shape[-1] // 2
    require(x.shape[-1] == 2 * width, "the last dimension is odd")
    out = x.new_empty((*x.shape[:-1], width))
    _geglu((out.numel() // width, cdiv(width, _COLUMNS), 1), x.contiguous(), out, width, COLUMNS=_COLUMNS)
    return out
