"""Keeps a small block's last result for as long as its input and its weights have the same values."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ...graph.checksums import Checksums
from ..cycle.binding import Binding
from ..cycle.block import DeployableBlock


class Memo:
    """A one-entry cache of a block's result. Callers must not write to the result."""

    def __init__(self) -> None:
        self._last: tuple[Hashable, Tensor, Any] | None = None
        self._checksums = Checksums()

    def __call__(self, block: DeployableBlock, x: Tensor, *constants: Any) -> Any:
        """Returns the cached result, or calls the block. Comparing the values synchronises with the device."""
        last, has_same_weights = self._last, self._checksums.compare()
        is_same = (
            last and _is_unchanged(block.binding) and last[0] == _key(block, x, constants) and torch.equal(last[1], x)
        )
        if last and is_same and has_same_weights():
            return last[2]
        self._last, replays = None, block.report.replays
        result = block.forward(x, *constants)
        if block.context.version is not None and block.report.replays > replays:
            self._last = _key(block, x, constants), x.clone(), result
            self._checksums = Checksums([weight for _, weight in block.binding.weights.in_use()])
        return result


def _is_unchanged(binding: Binding) -> bool:
    return binding.holds() and all(recording.bindings.are_current() for recording in binding.replays)


def _key(block: DeployableBlock, x: Tensor, constants: tuple[Any, ...]) -> Hashable:
    return id(block), block.binding.load, x.shape, x.dtype, x.device, constants
