"""Tensors computed from one block's weights alone, kept between calls.

Each new version rewrites them all, which covers an edit between runs however small. A write in mid-run shows in the
`samples`, which the owner has to compare before each use.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from ..graph.addresses import Samples

NamedWeights = Iterable[tuple[str, torch.Tensor]]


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
        """It names the load of the weights that they were made from. With None, nothing may be kept."""
        self.samples = Samples()
        """Those of the sources. It is replaced whenever a kept tensor is written."""
        self.pin_layers: Callable[[], AbstractContextManager[Placement | None]] = nullcontext
        """Holds the weights of the block's live layers in place. It gives None if a layer would do more than read."""
        self._kept: dict[Recipe, torch.Tensor] = {}

    def __contains__(self, recipe: Recipe) -> bool:
        return recipe in self._kept

    @property
    def has_copies(self) -> bool:
        return any(recipe.reads_values for recipe in self._kept)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._kept.values())

    def get(self, recipe: Recipe, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        if recipe not in self._kept:
            self._kept[recipe] = recipe.function(*weights)
            if recipe.reads_values:
                self.samples = Samples.joined([self.samples, Samples(weights)])
        return self._kept[recipe]

    def follow(self, version: Hashable, weights: NamedWeights) -> None:
        if version != self.version:
            self.rewrite(weights)
            self.version = version

    def rewrite(self, weights: NamedWeights) -> None:
        """Each tensor keeps its address, which captures read."""
        if stale := [recipe for recipe in self._kept if recipe.reads_values]:
            named = dict(weights)
            with torch.inference_mode():
                for recipe in stale:
                    self._kept[recipe].copy_(recipe.function(*[named[name] for name in recipe.weights]))
            self.samples = Samples([named[name] for recipe in stale for name in recipe.weights], self.samples)

    def clear(self) -> None:
        self._kept.clear()
        self.samples = Samples()
