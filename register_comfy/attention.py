"""ComfyUI's attention signature as one torch operation.

ComfyUI's own functions choose chunk sizes from the free memory of the moment, which a recording must not freeze.
"""

import torch.nn.functional as F
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None) -> Tensor:
    """Calls SDPA on [batch, heads, tokens, dim] tensors. Keys and values may have fewer heads than the queries."""
    if mask is not None and k.shape[1] < q.shape[1]:  # Only torch's slowest kernel takes both a mask and grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=k.shape[1] < q.shape[1])


def attention_of_heads(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Computes attention on [batch, heads, tokens, dim] inputs, and returns [batch, tokens, heads * dim]."""
    return attend(q, k, v, mask).transpose(1, 2).flatten(2)


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return attention_of_heads(q, k, v, mask)
