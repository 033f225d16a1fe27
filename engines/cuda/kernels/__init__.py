"""One kernel a file. Importing this package imports Triton."""

from collections.abc import Callable
from typing import Any

from .. import fused
from .add_bias import add_bias
from .convolve import convolve
from .geglu import geglu
from .grouped_linear import grouped_linear
from .linear_geglu import linear_geglu
from .norm_groups import norm_groups
from .norm_rows import norm_rows
from .short_attention import short_attention
from .upsample import upsample

KERNELS: dict[Callable[..., Any], Callable[..., Any]] = {
    fused.add_bias: add_bias,
    fused.convolve: convolve,
    fused.geglu: geglu,
    fused.grouped_linear: grouped_linear,
    fused.linear_geglu: linear_geglu,
    fused.norm_groups: norm_groups,
    fused.norm_rows: norm_rows,
    fused.short_attention: short_attention,
    fused.upsample: upsample,
}
