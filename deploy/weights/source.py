"""The interface through which a host's loader provides a model's weights."""

from collections.abc import Collection, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor, nn

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its parameters or buffers."""


class WeightSource:
    """Provides the modules' own parameters. A host subclasses it for a loader that keeps the weights elsewhere."""

    saves_cpu_time = False
    """Whether stock's layers would each fetch, unpack or patch their weights, which takes us less CPU time."""
    notes: Collection[str] = ()
    """Notes for the user about how the weights were handled in this run."""

    def acquire(self, root: nn.Module, x: Tensor, version: Hashable) -> AbstractContextManager[None]:
        """Holds the weights of `root` in place for one call on `x`. `version` is the host's number for this load."""
        return nullcontext()

    def in_use(self, slot: Slot, param: Tensor) -> Tensor:
        """Returns the tensor that eager code computes with in place of `param`, which is registered at `slot`."""
        return param

    def lasting(self, slots: Sequence[Slot], params: Sequence[Tensor]) -> list[Tensor | None] | None:
        """Returns, for each slot, a tensor whose address survives a reload, or None to use the parameter itself.

        Such a tensor is either the one in use or a buffer that the caller has to fill.
        """
        return None

    def pin(self, layer: nn.Module, stack: ExitStack) -> list[Any] | None:
        """Pins a called layer's weights until `stack` closes and returns them, or None if they need fetching."""
        return [*layer._parameters.values(), *layer._buffers.values()]
