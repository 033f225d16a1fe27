"""Tests that several passes share."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ....graph.edit import arguments, is_call
from ....graph.spec import is_tensor, spec

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def same_type(node: fx.Node, *others: Any) -> bool:
    """Whether all are tensors of one floating type. A kernel does no promotion."""
    dtype = spec(node).dtype
    return dtype in _FLOATS and all(is_tensor(other) and spec(other).dtype == dtype for other in others)


def terms(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """Both orders of the operands of a plain sum or product, or nothing if it has options or mixes types."""
    operands: Any = node.args
    if node.kwargs or len(operands) != 2 or not same_type(node, *operands):
        return []
    return [(operands[0], operands[1]), (operands[1], operands[0])]


def same_shape(node: fx.Node, *others: fx.Node) -> bool:
    return all(spec(other).shape == spec(node).shape for other in others)


def on_all_axes(setting: Any) -> Any:
    """The value of a setting such as a stride, or None if it differs between the axes."""
    values = set(setting) if isinstance(setting, (tuple, list)) else {setting}
    return values.pop() if len(values) == 1 else None


def rms_norm_of(node: fx.Node) -> tuple[fx.Node, fx.Node, float] | None:
    """The input, the weight and the epsilon, if `node` is an RMSNorm with a weight over the last axis."""
    if not is_call(node, "rms_norm"):
        return None
    x, shape, gamma, eps = arguments(node, "input", "normalized_shape", weight=None, eps=None)
    if len(shape) != 1 or not same_type(node, x, gamma):
        return None
    return x, gamma, _default_eps(spec(x).dtype) if eps is None else eps


@cache
def _default_eps(dtype: torch.dtype) -> float:
    """Older versions of torch take that of `dtype`, and newer ones that of float32."""
    small = torch.tensor([2**-12], dtype=dtype)
    return float(torch.finfo(torch.float32 if F.rms_norm(small, (1,)) > 0.5 else dtype).eps)
