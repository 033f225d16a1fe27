"""Keeps a small block's last result for as long as its input and its weights have the same values."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .block import DeployableBlock


class Memo:
    """Results are read-only."""

    def __init__(self) -> None:
        self._last: tuple[Hashable, Tensor, Any] | None = None

    def __call__(self, block: DeployableBlock, x: Tensor, *constants: Any) -> Any:
        """The comparison waits for the device."""
        key, last = (id(block), block.context.version, x.shape, x.dtype, x.device, constants), self._last
        if last and last[0] == key and block.is_unchanged() and torch.equal(last[1], _bytes_read(block, x)):
            return last[2]
        self._last, replays = None, block.report.replays
        result = block.forward(x, *constants)
        if block.report.replays > replays:
            self._last = key, _bytes_read(block, x), result
        return result


def _bytes_read(block: DeployableBlock, x: Tensor) -> Tensor:
    return torch.cat([tensor.flatten().contiguous().view(torch.uint8) for tensor in (x, *block.weights_in_use())])
