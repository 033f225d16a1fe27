"""Tensors computed from one block's weights alone, kept between calls and rewritten when those may have changed."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import torch


class Recipe(NamedTuple):
    function: Callable[..., torch.Tensor]
    weights: tuple[str, ...]
    """The names of its arguments."""
    reads_values: bool = True


class DerivedWeights:
    def __init__(self) -> None:
        self.version: Hashable = None
        """Changes whenever the weights' values may have. None means that nobody can tell, so nothing may be kept."""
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
