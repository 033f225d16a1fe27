"""A grouped GEMM: multiplies one short input by many weights in one launch, without copying the weights.

A transformer's cross-attention keys and values then cost little more than reading their weights once, so they are
computed on every call and there is no cache of them to go stale.
"""

from collections.abc import Sequence

from torch import Tensor

from .launch import Kernel, accumulates_in_half, cdiv, has_fast_dot, require

_BLOCK_M, _BLOCK_N, _BLOCK_K = 64, 128, 64
_MAX_M = 1024
_grouped_linear = Kernel("grouped_linear")


def grouped_linear(x: Tensor, addresses: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    n, k = weights[0].shape
    require(has_fast_dot(x.dtype), "fp16 or bf16 tensor cores (Ampere or newer) are required")
    require(not accumulates_in_half(x.dtype), "cuBLAS is faster with fp16 accumulation")
    require(k % _BLOCK_K == 0, "K is not a multiple of BLOCK_K")
    require(n * k < 2**31, "the tensors are too large for 32-bit indices")
    require(
        all(weight.is_contiguous() and weight.data_ptr() % 16 == 0 for weight in weights),
        "a weight is not contiguous and aligned",
    )
    m = x.numel() // k
    require(x.shape[-1] == k, "the input and the weights differ in K")
    require(m <= _MAX_M, "M is too large")
    out = x.new_empty((len(weights), *x.shape[:-1], n))
    _grouped_linear(
        (cdiv(m, _BLOCK_M), cdiv(n, _BLOCK_N), len(weights)),
        x.contiguous(), addresses, out, m, n, k,
        BLOCK_M=_BLOCK_M, BLOCK_N=_BLOCK_N, BLOCK_K=_BLOCK_K, num_warps=4, num_stages=3,
    )  # fmt: skip
    return out.unbind()
