"""Tensors computed from one block's weights alone, kept between calls and rewritten when those may have changed."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch


class Recipe(NamedTuple):
    function: Callable[..., torch.Tensor]
    weights: tuple[str, ...]
    """The names of its arguments."""
    reads_values: bool = True


class Placement(NamedTuple):
    """All that a call of a block's live layers depends on, apart from the values of their weights."""

    kind: Hashable
    """Equal for layers that launch the same kernels."""
    place: Hashable


class DerivedWeights:
    def __init__(self) -> None:
        self.version: Hashable = None
        """Changes whenever the weights' values may have. None means that nobody can tell, so nothing may be kept."""
        self.hold_layers: Callable[[], AbstractContextManager[Placement | None]] = nullcontext
        """Holds the weights of the block's live layers in place. It gives None if a layer would do more than read."""
        self._kept: dict[Recipe, torch.Tensor] = {}

    def __contains__(self, recipe: Recipe) -> bool:
        return recipe in self._kept

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._kept.values())

    def get(self, recipe: Recipe, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        if recipe not in self._kept:
            self._kept[recipe] = recipe.function(*weights)
        return self._kept[recipe]

    def follow(self, version: Hashable, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Brings everything up to date, at its old address, which captured graphs read."""
        if version is None or version != self.version:
            stale = [(recipe, tensor) for recipe, tensor in self._kept.items() if recipe.reads_values]
            named = dict(weights) if stale else {}
            for recipe, tensor in stale:
                with torch.inference_mode():
                    tensor.copy_(recipe.function(*[named[name] for name in recipe.weights]))
            self.version = version

    def clear(self) -> None:
        self._kept.clear()
