"""What a recording knows about a tensor: everything but its values."""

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


def spec(node: fx.Node) -> Spec:
    """The tensor that `node` gave when it was recorded."""
    return node.meta["spec"]
