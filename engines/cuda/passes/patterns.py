"""Tests that several passes share."""

from typing import Any

import torch
from torch import fx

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
