"""A cache of tensors that are computed from one block's weights alone.

A new weight version recomputes them all. A write to a weight in mid-run shows only in the `checksums`, which the owner
must compare before each use.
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
    """The names of the weights that are passed to `function`."""
    reads_values: bool = True


class Placement(NamedTuple):
    """Everything that a block's called layers depend on, apart from the values of their weights."""

    kind: Hashable
    """A key that is equal for layers that launch the same kernels."""
    place: Hashable


class DerivedWeights:
    def __init__(self) -> None:
        self.version: Hashable = None
        """Identifies the weight load that the cached tensors were computed from. None disables caching."""
        self.pin_layers: Callable[[], AbstractContextManager[Placement | None]] = nullcontext
        """Pins the weights of the block's called layers. Yields None if a layer would do more than read its weights."""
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
        """Returns checksums of the named source weights, or of all. The result is cached until a copy is written."""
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
        """Recomputes each copy in place, because captured graphs read its address."""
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
