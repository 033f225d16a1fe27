"""A stateless forward for SPAN's re-parameterised convolution, whose own forward stores merged weights on each call."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...deploy.guards.trust import added_code
from ...graph.swap import swapped
from ...register_comfy.sources import fingerprint

_MODULE = "spandrel.architectures.SPAN.__arch.span"
_SOURCES = {"forward": "cb0a85f488949d25", "update_params": "cb5e561c94b5141f"}
"""The fingerprints of the methods that `_forward` is equivalent to."""


def stateless(network: nn.Module) -> AbstractContextManager[Any]:
    """Replaces the forward for one call of `network`, unless its code or one of its layers has been changed."""
    kind = getattr(sys.modules.get(_MODULE), "Conv3XC", None)
    layers = [module for module in network.modules() if type(module) is kind]
    is_known = layers and all(_fingerprint(kind, name) == digest for name, digest in _SOURCES.items())
    return swapped(kind, "forward", _forward) if is_known and all(map(_is_as_built, layers)) else nullcontext()


def _fingerprint(kind: Any, name: str) -> str:
    code = getattr(getattr(kind, name), "__code__", None)
    return fingerprint(code) if code else ""


def _is_as_built(layer: Any) -> bool:
    is_plain = type(layer.eval_conv) is nn.Conv2d and layer.eval_conv.padding_mode == "zeros"
    is_patched = (
        added_code(layer.eval_conv) or "update_params" in vars(layer) or "_conv_forward" in vars(layer.eval_conv)
    )
    return is_plain and not (layer.training or is_patched)


def _forward(layer: Any, x: Tensor) -> Tensor:
    """Merges a 1x1, a 3x3 and a 1x1 convolution and the 1x1 shortcut around them into one 3x3 convolution."""
    (expand, spatial, reduce), merged = layer.conv, layer.eval_conv
    first, last = expand.weight.flatten(1), reduce.weight.flatten(1)
    outer = (last @ spatial.weight.flatten(1)).unflatten(1, (-1, 9))
    weight = (first.t() @ outer).unflatten(2, (3, 3)) + F.pad(layer.sk.weight, (1, 1, 1, 1))
    bias = F.linear(expand.bias, outer.sum(2), F.linear(spatial.bias, last, reduce.bias)) + layer.sk.bias
    x = F.conv2d(x, weight, bias, merged.stride, merged.padding, merged.dilation, merged.groups)
    return F.leaky_relu(x, 0.05) if layer.has_relu else x
