"""Matmuls and attention."""

from typing import Any

import torch
import torch.nn.functional as F

from ..ops import register_op
from .common import Flow, Tensor, torch_callables
from .elementwise import where


@register_op(F.linear)
def linear(flow: Flow, input: Tensor, weight: Tensor, bias: Tensor = None) -> Tensor:
    if input.ndim == 1:
        return linear(flow, input.unsqueeze(0), weight, bias).squeeze(0)
    result = flow._C.matmul(input, weight, transpose_b=True)
    return result if bias is None else result + bias


@register_op(*torch_callables("matmul", "__matmul__"))
def matmul(flow: Flow, input: Tensor, other: Tensor) -> Tensor:
    # OneFlow aborts the process on some matmuls with a 1-D operand.
    if other.ndim == 1:
        return matmul(flow, input, other.unsqueeze(1)).squeeze(-1)
    if input.ndim == 1:
        return matmul(flow, input.unsqueeze(0), other).squeeze(-2)
    if not input.is_cuda and input.dtype in (flow.float16, flow.bfloat16):
        # OneFlow has no half-precision CPU matmul, but a Control-LoRA multiplies its factors in its file's dtype.
        return flow.matmul(input.float(), other.float()).to(input.dtype)
    return flow.matmul(input, other)


@register_op(*torch_callables("mm", "bmm"))
def mm(flow: Flow, input: Tensor, mat2: Tensor) -> Tensor:
    return matmul(flow, input, mat2)


@register_op(*torch_callables("baddbmm"))
def baddbmm(flow: Flow, input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    result = flow._C.matmul(batch1, batch2, alpha=alpha)
    return result + input * beta if beta else result


@register_op(*torch_callables("addmm"))
def addmm(flow: Flow, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return baddbmm(flow, input, mat1, mat2, beta=beta, alpha=alpha)


@register_op(torch.einsum)
def einsum(flow: Flow, equation: str, *operands: Any) -> Tensor:
    if isinstance(operands[0], (tuple, list)):
        operands = tuple(operands[0])
    return flow.einsum(equation.replace(" ", ""), *operands)


@register_op(F.scaled_dot_product_attention)
def attention(
    flow: Flow,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p or is_causal or enable_gqa:
        raise NotImplementedError("attention with dropout, causal masking or grouped queries")
    if attn_mask is None and scale is None and _can_fuse(flow, query, key, value):
        batch, heads, tokens, _ = query.shape
        packed = (tensor.transpose(1, 2).flatten(2) for tensor in (query, key, value))
        fused = flow._C.fused_multi_head_attention_inference(*packed, heads)
        return fused.reshape(batch, tokens, heads, -1).transpose(1, 2)

    # Half-precision scores can overflow, which torch's kernels avoid by keeping them in float32.
    score_dtype = flow.float64 if query.dtype == flow.float64 else flow.float32
    alpha = query.shape[-1] ** -0.5 if scale is None else scale
    scores = flow._C.matmul(query.to(score_dtype), key.to(score_dtype), transpose_b=True, alpha=alpha)
    if attn_mask is not None and attn_mask.dtype == flow.bool:
        scores = where(flow, attn_mask, scores, float("-inf"))
    elif attn_mask is not None:
        scores = scores + attn_mask.to(score_dtype)
    return matmul(flow, flow.softmax(scores, -1).to(value.dtype), value)


def _can_fuse(flow: Flow, query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Returns True if the fused kernel supports this GPU and head dimension. On any other it aborts the process."""
    return (
        query.is_cuda
        and query.dtype == flow.float16
        and hasattr(flow._C, "fused_multi_head_attention_inference")
        and flow.cuda.get_device_capability(query.device.index) in ((7, 0), (7, 5), (8, 0), (8, 6), (8, 9))
        and query.ndim == key.ndim == value.ndim == 4
        and tuple(query.shape)[:2] == tuple(key.shape)[:2] == tuple(value.shape)[:2]
        and query.shape[-1] % 8 == value.shape[-1] % 8 == 0
    )
