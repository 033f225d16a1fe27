"""Turns a stored weight into a GEMM's operand: one launch unpacks it, and one rank-k update adds its LoRAs.

The result is a temporary, so all layers share the allocator's memory for it.
"""

from typing import cast

import torch
from torch import Tensor, nn

from ....graph.tree import Constant
from ....register_comfy import gguf
from ..uploads import on_device
from .launch import Kernel, cdiv

_ROWS, _GROUP = 256, 16
_dequantize = Kernel("dequantize")


def produce_weight(layer: nn.Module, request: Constant) -> list[Tensor]:
    name, dtype, device = cast(gguf.Request, request.value)
    data, kind, shape, patches = gguf.stored(layer, name)
    loras = [lora for patch in patches if isinstance(patch, list) for lora in patch]
    tensors = iter(on_device([data, *(factor for lora in loras for factor in lora[:2])], device))
    data = next(tensors)
    weight = (dequantize(data, kind, dtype) if kind else data.to(dtype, copy=bool(patches))).view(shape)
    for patch in patches:
        if isinstance(patch, list):
            _add_loras(weight, [lora._replace(up=next(tensors), down=next(tensors)) for lora in patch])
        else:
            weight = patch(weight).to(dtype)
    return [weight]


def dequantize(data: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """Returns the dequantised values of the GGUF blocks in `data`, as a vector."""
    values, nbytes = gguf.BLOCK_SIZES[kind]
    data = data.contiguous().view(torch.uint8)
    out = data.new_empty(data.numel() // nbytes * values, dtype=dtype)
    groups = len(out) // _GROUP
    _dequantize(
        (cdiv(groups, _ROWS), 1, 1), data.clone() if data.data_ptr() % 16 else data, out, groups,
        FORMAT=kind, VALUES=values, BYTES=nbytes, ROWS=_ROWS,
    )  # fmt: skip
    return out


def _add_loras(weight: Tensor, loras: list[gguf.Lora]) -> None:
    """Adds LoRAs to `weight` in place. They are concatenated along their rank, so that one pass suffices."""
    up, down, scale, offset = loras[0]
    if len(loras) > 1:
        up = torch.cat([lora.up.float() * lora.scale for lora in loras], 1)
        down, scale = torch.cat([lora.down.to(weight.dtype) for lora in loras]), 1.0
    target = weight.narrow(*offset) if offset else weight
    target.flatten(1).addmm_(up.to(weight.dtype), down.to(weight.dtype), alpha=scale)
