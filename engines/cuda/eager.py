"""Selects the same library kernels for the engine and for the eager reference call, so that they share cuDNN plans.

cuDNN makes a plan for each new shape and layout, which takes far longer than the call itself.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

_ORDER = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_backends(device: torch.device) -> AbstractContextManager[Any]:
    """Selects SDPA backends in ComfyUI's order. Flash needs no plan per size; without it, cuDNN is fastest."""
    return sdpa_kernel(_ORDER, set_priority=True) if device.type == "cuda" else nullcontext()


class SharedPlans(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.conv2d and len(args) > 1 and args[0].is_cuda and args[0].ndim == 4:
            x, weight, *rest = args
            if x.is_contiguous() and weight.is_contiguous():  # The caller then expects a contiguous result.
                return function(x.contiguous(memory_format=torch.channels_last), weight, *rest, **kwargs).contiguous()
        elif function is F.scaled_dot_product_attention and args:
            with attention_backends(args[0].device):
                return function(*args, **kwargs)
        return function(*args, **kwargs)
