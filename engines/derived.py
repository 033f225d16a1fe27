"""Tensors computed from one block's weights alone, kept between calls.

Each new version rewrites them all. A write in mid-run shows in the `checksums`, which the owner has to compare before
each use.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from ..graph.checksums import Checksums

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
        """The load of the weights that the kept tensors were made from. With None, nothing may be kept."""
        self.pin_layers: Callable[[], AbstractContextManager[Placement | None]] = nullcontext
        """Holds the weights of the block's live layers in place. It gives None if a layer would do more than read."""
        self._kept: dict[Recipe, torch.Tensor] = {}
        self._sources: dict[Recipe, Checksums] = {}
        self._joined: dict[Collection[str] | None, Checksums] = {}

    def __contains__(self, recipe: Recipe) -> bool:
        return recipe in self._kept

    @property
    def has_copies(self) -> bool:
        return bool(self._sources)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._kept.values())

    def checksums(self, names: frozenset[str] | None = None) -> Checksums:
        """Checksums of the named source weights, or of all. The same object is returned until a copy is written."""
        if names not in self._joined:
            by_sources = {recipe.weights: each for recipe, each in self._sources.items()}
            parts = [each for sources, each in by_sources.items() if names is None or names.issuperset(sources)]
            self._joined[names] = Checksums.joined(parts)
        return self._joined[names]

    def get(self, recipe: Recipe, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        if recipe not in self._kept:
            self._kept[recipe] = recipe.function(*weights)
            if recipe.reads_values:
                self._sources[recipe] = Checksums(weights)
                self._joined.clear()
        return self._kept[recipe]

    def follow(self, version: Hashable, weights: NamedWeights) -> None:
        if version != self.version:
            self.rewrite(weights)
            self.version = version

    def rewrite(self, weights: NamedWeights) -> None:
        """Recomputes each copy at its old address, which captures read."""
        named = dict(weights) if self._sources else {}
        for recipe in self._sources:
            sources = [named[name] for name in recipe.weights]
            with torch.inference_mode():
                self._kept[recipe].copy_(recipe.function(*sources))
            self._sources[recipe] = Checksums(sources)
            self._joined.clear()

    def clear(self) -> None:
        for table in (self._kept, self._sources, self._joined):
            table.clear()
