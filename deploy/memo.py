"""Keeps a block's last result for as long as its input has the same values and its weights the same version."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .block import DeployableBlock


class Memo:
    """Results are read-only."""

    def __init__(self) -> None:
        self._last: tuple[Hashable, Tensor, Any] | None = None
        self._given: Callable[[], Tensor | None] = lambda: None
        self._guesses = False

    def __call__(self, block: DeployableBlock, x: Tensor, *constants: Any) -> Any:
        """The comparison waits for the device."""
        key, self._given = _key(block, x, constants), weakref.ref(x)
        is_new = not self._last or self._last[0] != key
        if self._last and not is_new and block.is_unchanged() and torch.equal(self._last[1], x):
            return self._last[2]
        self._last, self._guesses = None, is_new  # An input that has changed in mid-run is likely to change again.
        replays = block.report.replays
        result = block.forward(x, *constants)
        if block.context.version is not None and block.report.replays > replays:
            self._last = (key, x.clone(), result)
        return result

    def guess(self, block: DeployableBlock, x: Tensor, *constants: Any) -> tuple[Any, Callable[[], bool]] | None:
        """The kept result if `x` is the tensor of the last call, and a function that tells whether it still holds.

        That function does not wait for what is launched in the meantime.
        """
        if not (self._last and self._guesses and self._given() is x and self._last[0] == _key(block, x, constants)):
            return None
        is_equal = _compare_in_stream(self._last[1], x)
        return self._last[2], lambda: block.is_unchanged() and is_equal()


def _key(block: DeployableBlock, x: Tensor, constants: tuple[Any, ...]) -> Hashable:
    return id(block), block.context.version, x.shape, x.dtype, x.device, constants


def _compare_in_stream(first: Tensor, second: Tensor) -> Callable[[], bool]:
    verdict = (first == second).all().to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(first.device).record_event() if first.is_cuda else None

    def is_equal() -> bool:
        if arrived:
            arrived.synchronize()
        return bool(verdict)

    return is_equal
