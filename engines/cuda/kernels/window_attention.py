"""Launches fp32 window attention, which reads strided Q, K and V and never materialises the scores."""

import torch
from torch import Tensor

from . import launch
from .launch import Kernel, cdiv, heads_of, require

MAX_HEAD_DIM, _QUERIES = 32, 64
_window_attention = Kernel("window_attention")


def window_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor, mask: Tensor | None) -> Tensor:
    (windows, heads, queries, head_dim), keys, masks = q.shape, k.shape[2], 0 if mask is None else mask.shape[1]
    require(q.dtype == torch.float32, "the dtype is not fp32")
    require(launch.has_fast_dot(torch.float16), "the GPU is older than Ampere")
    require(head_dim <= MAX_HEAD_DIM, "the head dimension is too large")
    require(k.shape == v.shape == (windows, heads, keys, head_dim), "the shapes of Q, K and V do not match")
    require(bias.shape[-3:] == (heads, queries, keys), "the bias has another shape")
    require(bias.numel() == heads * queries * keys, "the bias is not shared by all windows")
    require(
        mask is None or (mask.shape == (1, masks, 1, queries, keys) and windows % masks == 0),
        "the mask has another shape",
    )
    out, bias = q.new_empty((windows, queries, heads, head_dim)), bias.contiguous()
    _window_attention(
        (windows * heads * cdiv(queries, _QUERIES), 1, 1),
        *heads_of(q), *heads_of(k), *heads_of(v), bias, bias if mask is None else mask.contiguous(), out,
        masks, heads, queries, keys, head_dim, scale, PADDED=MAX_HEAD_DIM, num_stages=1,
    )  # fmt: skip
    return out.transpose(1, 2)
