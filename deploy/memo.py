"""Keeps a block's last result for as long as its input has the same values and its weights the same version."""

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
        key = id(block), block.context.version, x.shape, x.dtype, x.device, constants
        if self._last and self._last[0] == key and block.is_unchanged() and torch.equal(self._last[1], x):
            return self._last[2]
        self._last = None
        replays = block.report.replays
        result = block.forward(x, *constants)
        if block.context.version is not None and block.report.replays > replays:
            self._last = (key, x.clone(), result)
        return result
