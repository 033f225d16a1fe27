"""Tensor metadata as a recording stores it: shape, strides, dtype and device."""

import math
from typing import NamedTuple

import torch
from torch import fx


class Spec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def is_tensor(node: object) -> bool:
    """Returns whether `node` produces one tensor. Other nodes produce sizes, layers or several tensors."""
    return isinstance(node, fx.Node) and "spec" in node.meta


def spec(node: fx.Node) -> Spec:
    """Returns the metadata of the node's result as it was recorded. The sizes may differ in a replay."""
    return node.meta["spec"]
