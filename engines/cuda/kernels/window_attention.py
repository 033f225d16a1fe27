"""Window attention through torch's memory-efficient kernel, which never stores the scores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .launch import require

_ALIGNMENT = 8


def window_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    width, windows = v.shape[3], len(q) if mask is None else mask.shape[1]
    require(q.is_cuda and q.shape[:2] == k.shape[:2] == v.shape[:2] and len(q) % windows == 0)
    q, k, v = (F.pad(x, (0, -x.shape[3] % _ALIGNMENT)) if x.shape[3] % _ALIGNMENT else x for x in (q, k, v))
    bias = bias.contiguous() if mask is None else (bias.contiguous() + mask[0]).contiguous()
    # The kernel's grid has room for fewer than 2**16 windows.
    require(windows < 2**16)
    images = zip(*(x.split(windows) for x in (q, k, v)), strict=True)
    results = [F.scaled_dot_product_attention(*image, bias, scale=1.0) for image in images]
    return (results[0] if len(results) == 1 else torch.cat(results))[..., :width]
