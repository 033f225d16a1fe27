"""ComfyUI's attention signature as one torch operation.

ComfyUI's own functions choose chunk sizes from the free memory of the moment, which a recording must not freeze.
"""

import torch
import torch.nn.functional as F


def attention_of_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """For inputs whose heads are already an axis of their own, before the tokens."""
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, heads: int) -> torch.Tensor:
    return attention_of_heads(*(t.unflatten(2, (heads, -1)).transpose(1, 2) for t in (q, k, v)))
