"""torch's global flags that select a kernel or its precision. A capture freezes them, but nodes may toggle them."""

from collections.abc import Hashable

import torch

_PRECISIONS = [("cuda", "matmul"), ("cuda", "conv")]
_NAMES = """cublas_allow_fp16_accumulation cublas_allow_fp16_reduced_precision_reduction
    cublas_allow_bf16_reduced_precision_reduction cudnn_enabled cudnn_benchmark cudnn_deterministic
    deterministic_algorithms flash_sdp_enabled mem_efficient_sdp_enabled cudnn_sdp_enabled math_sdp_enabled""".split()

# From torch 2.9 on, TF32 has a new interface, and the old getters raise once anyone has used it.
_precision = getattr(torch._C, "_get_fp32_precision_getter", None)
_NAMES += [] if _precision else ["cublas_allow_tf32", "cudnn_allow_tf32"]
_GETTERS = [getter for name in _NAMES if (getter := getattr(torch._C, f"_get_{name}", None))]


def switches() -> Hashable:
    precisions = [_precision(*names) for names in _PRECISIONS] if _precision else []
    return (*[getter() for getter in _GETTERS], *precisions)
