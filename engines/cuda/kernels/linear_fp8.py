"""cuBLAS's fp8 GEMM with per-tensor scales, which it applies at no cost."""

import torch
from torch import Tensor

from .launch import require


def linear_fp8(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    require(x.is_cuda, "the input is not on a GPU")
    rows = x.reshape(-1, x.shape[-1])
    gemm = torch._scaled_mm(rows, weight.T, x_scale, weight_scale, bias, out_dtype=dtype, use_fast_accum=True)
    return gemm.view(*x.shape[:-1], -1)
