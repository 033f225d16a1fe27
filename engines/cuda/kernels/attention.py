"""Chooses the attention kernel by the number of keys."""

from torch import Tensor

from .long_attention import long_attention
from .short_attention import short_attention

_FEW_KEYS = 384


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    return (short_attention if k.shape[2] <= _FEW_KEYS else long_attention)(q, k, v, scale)
