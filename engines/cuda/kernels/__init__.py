"""One kernel a file. Importing this package imports Triton."""

from collections.abc import Callable
from typing import Any

from .. import fused
from . import (
    add_bias,
    convolve,
    geglu,
    grouped_linear,
    linear_fp8,
    linear_geglu,
    norm_groups,
    norm_rows,
    quantize,
    short_attention,
    upsample,
)

KERNELS: dict[Callable[..., Any], Callable[..., Any]] = {
    fused.add_bias: add_bias.add_bias,
    fused.convolve: convolve.convolve,
    fused.geglu: geglu.geglu,
    fused.grouped_linear: grouped_linear.grouped_linear,
    fused.linear_geglu: linear_geglu.linear_geglu,
    fused.linear_fp8: linear_fp8.linear_fp8,
    fused.linear_geglu_fp8: linear_geglu.linear_geglu_fp8,
    fused.norm_rows_fp8: norm_rows.norm_rows,
    fused.quantize: quantize.quantize,
    fused.norm_groups: norm_groups.norm_groups,
    fused.norm_rows: norm_rows.norm_rows,
    fused.attention: short_attention.short_attention,
    fused.upsample: upsample.upsample,
}
