"""Where a model's weights come from."""

from collections.abc import Collection, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor, nn

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its parameters or buffers."""


class WeightSource:
    """This one gives the modules' own tensors. A host subclasses it for a loader that keeps the weights elsewhere."""

    saves_host_time = False
    """Whether stock's layers would each fetch, unpack or patch their weights, which costs us less."""
    notes: Collection[str] = ()
    """What the user should hear about how the weights were handled in this run."""

    def acquire(self, root: nn.Module, x: Tensor, version: Hashable) -> AbstractContextManager[None]:
        """Holds the weights of `root` in place for one call on `x`. `version` is the host's number for this load."""
        return nullcontext()

    def in_use(self, slot: Slot, own: Tensor) -> Tensor:
        """The tensor that the module's own code computes with, where the module holds `own`."""
        return own

    def lasting(self, slots: Sequence[Slot], own: Sequence[Tensor]) -> list[Tensor | None] | None:
        """For each slot, a tensor whose address outlasts a reload, or None for the module's own.

        It is the one in use, or else a buffer that the caller has to fill.
        """
        return None

    def pin(self, layer: nn.Module, stack: ExitStack) -> list[Any] | None:
        """What a live layer reads, held in place until `stack` closes, or None if it would have to fetch that."""
        return [*layer._parameters.values(), *layer._buffers.values()]
