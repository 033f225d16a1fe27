"""Tensors computed from one block's weights alone, kept between calls and rewritten when the weights may have changed."""

from collections.abc import Callable, Hashable

import torch


class DerivedWeights:
    def __init__(self) -> None:
        self.version: Hashable = None
        """Changes whenever the weights' values may have. None means that nobody can tell, so nothing may be kept."""
        self._kept: dict[Hashable, tuple[torch.Tensor, Hashable]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor, _ in self._kept.values())

    def get(self, key: Hashable, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The current value. Its address never changes, because captured graphs read it."""
        if key not in self._kept:
            self._kept[key] = (compute(), self.version)
        tensor, version = self._kept[key]
        if version != self.version:
            with torch.inference_mode():
                tensor.copy_(compute())
            self._kept[key] = (tensor, self.version)
        return tensor

    def clear(self) -> None:
        self._kept.clear()
