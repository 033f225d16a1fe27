"""Pattern-matching helpers that several passes share."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from ....graph.edit import arguments, is_call
from ....graph.spec import is_tensor, spec

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def same_type(node: fx.Node, *others: Any) -> bool:
    """Returns whether all nodes are tensors of one floating dtype. Our kernels do no type promotion."""
    dtype = spec(node).dtype
    return dtype in _FLOATS and all(is_tensor(other) and spec(other).dtype == dtype for other in others)


def terms(node: fx.Node) -> list[tuple[fx.Node, fx.Node]]:
    """Returns both operand orders of a plain add or mul, or nothing if it has options or mixes dtypes."""
    operands: Any = node.args
    if node.kwargs or len(operands) != 2 or not same_type(node, *operands):
        return []
    return [(operands[0], operands[1]), (operands[1], operands[0])]


def same_shape(node: fx.Node, *others: fx.Node) -> bool:
    return all(spec(other).shape == spec(node).shape for other in others)


def on_all_axes(setting: Any) -> Any:
    """Returns the common value of a per-axis setting such as a stride, or None if the axes differ."""
    values = set(setting) if isinstance(setting, (tuple, list)) else {setting}
    return values.pop() if len(values) == 1 else None


def rms_norm_of(node: fx.Node) -> tuple[fx.Node, fx.Node, float] | None:
    """Returns (input, weight, eps) if `node` is an RMSNorm with a weight over the last axis, else None."""
    if not is_call(node, "rms_norm"):
        return None
    x, shape, gamma, eps = arguments(node, "input", "normalized_shape", weight=None, eps=None)
    if len(shape) != 1 or not same_type(node, x, gamma):
        return None
    return x, gamma, _default_eps(spec(x).dtype) if eps is None else eps


@cache
def _default_eps(dtype: torch.dtype) -> float:
    """Returns `rms_norm`'s default eps, which is that of `dtype` in older torch and that of fp32 in newer."""
    small = torch.tensor([2**-12], dtype=dtype)
    return float(torch.finfo(torch.float32 if F.rms_norm(small, (1,)) > 0.5 else dtype).eps)
