"""The feed-forward's first GEMM with a GEGLU epilogue, so that the 2N-column intermediate never reaches memory.

Our GEMM matches cuBLAS only with Hopper's TMA. Other GPUs use cuBLAS followed by `geglu`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fused import FP8
from . import launch
from .geglu import geglu
from .launch import HALF, Kernel, Tiles, cdiv
from .linear_fp8 import linear_fp8

_BLOCK_M, _BLOCK_N, _BLOCK_K_BYTES, _BAND = 128, 128, 128, 16
_linear_geglu = Kernel("linear_geglu")


def linear_geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x, weight = x.contiguous(), weight.contiguous()
    if launch.accumulates_in_half(x.dtype) or not _fits(x, weight, bias):
        return geglu(F.linear(x, weight, bias))
    return _launch(x, weight, bias, bias, bias)[0]


def linear_geglu_fp8(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    if not _fits(x, weight, bias):
        result = geglu(linear_fp8(x, x_scale, weight, weight_scale, bias, bias.dtype))
        return result, torch.linalg.vector_norm(result, math.inf).float()[None]
    return _launch(x, weight, bias, x_scale, weight_scale)


def _fits(x: Tensor, weight: Tensor, bias: Tensor) -> bool:
    aligned = all(number % 16 == 0 for number in (weight.shape[1], x.data_ptr(), weight.data_ptr()))
    aligned &= x.shape[-1] == weight.shape[1]
    return aligned and len(weight) % (2 * _BLOCK_N) == 0 and bias.dtype in HALF and launch.hopper_sms() > 0


def _launch(x: Tensor, weight: Tensor, bias: Tensor, x_scale: Tensor, weight_scale: Tensor) -> tuple[Tensor, Tensor]:
    n, k = weight.shape[0] // 2, weight.shape[1]
    m, block_k, scaled = x.numel() // k, _BLOCK_K_BYTES // x.element_size(), x.dtype == FP8
    sms, tiles = launch.hopper_sms(), cdiv(m, _BLOCK_M) * (n // _BLOCK_N)
    halved = not scaled and launch.prefers_half_tiles(2 * tiles, tiles)
    block_n, stages = (_BLOCK_N // 2, 5) if halved else (_BLOCK_N, 3 if scaled else 4)
    programs = min(sms, tiles * _BLOCK_N // block_n)
    out = bias.new_empty((*x.shape[:-1], n))
    peaks = bias.new_empty(programs, dtype=torch.float32) if scaled else bias
    _linear_geglu(
        (programs, 1, 1),
        Tiles(x, (m, k), (k, 1)),
        Tiles(weight, (2, n, k), (n * k, k, 1)),
        bias.contiguous(),
        Tiles(out, (m, n), (n, 1)),
        x_scale, weight_scale, peaks, m, n, k,
        BLOCK_M=_BLOCK_M, BLOCK_N=block_n, BLOCK_K=block_k, BAND=_BAND, SCALED=scaled, num_warps=8, num_stages=stages,
    )  # fmt: skip
    return out, peaks
