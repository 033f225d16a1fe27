"""The contract between a deployable module and an engine.

An engine is given one piece of a recording as a `torch.fx.Graph`:

- Placeholders come first: the activations, then the weights. A weight's `meta["weight"]` is its name in the block.
  For an engine with `live_layers`, a weight may be a layer, which has no spec and is only passed to `call_layer`
  or `produce_weight`.
- For an engine with `any_size`, the activations end with integers, and some nodes compute or check sizes. A call
  whose sizes fail a check raises `Diverged`.
- Every other node is a `call_function` of a torch callable, with the arguments that the block passed, or an
  `operator.getitem` on a call that returned several tensors. No node writes in place.
- `meta["spec"]` describes each tensor. `meta["patch"]` names the converted patch that a node came from, if any.
- The output is a tuple of nodes.

The graph is shared: an engine that edits it works on a copy.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import fx

from ..graph.fallback import Fallback, Reason
from .derived import DerivedWeights

Runner = Callable[[Sequence[Any], Sequence[torch.Tensor]], list[torch.Tensor]]
"""Activations and weights in, outputs out.

The outputs belong to the caller, and no later call touches them. Images and videos may be channels last;
the others are contiguous. The activations may have any strides. A runner keeps no reference to its arguments.
"""

Operation = Callable[..., list[torch.Tensor]]

Capturing = Callable[[torch.device, int], AbstractContextManager[Any]]
"""The host's context around a capture that needs so many new bytes."""

TOO_LARGE = Reason("its tensors are so large that the GPU never waits for the host")
"""Why an engine makes no full graph of a call, however often it is asked."""


class Executable(ABC):
    """A compiled graph, shared by all blocks of one structure."""

    fuses = saves_launches = True
    """The second is about a capture at the recorded size."""
    needs_rehearsal = False
    """Whether it runs code that must be tried before a capture, and so cannot join a full graph."""

    @abstractmethod
    def bind(self, derived: DerivedWeights) -> Runner:
        """A runner for one block. It is dropped as soon as one of that block's weights moves."""


class Engine(ABC):
    name: str
    lossy = False
    any_size = False
    """Whether a compiled graph takes other sizes than the recorded ones."""
    live_layers = False

    @property
    def full_graphs(self) -> bool:
        """Whether to run whole model calls as one graph at present."""
        return False

    @property
    def graphs_are_off(self) -> bool:
        """Whether the host has switched off the CUDA graphs that the engine would make, or left no room for any."""
        return False

    @abstractmethod
    def why_unavailable(self, device: torch.device, dtype: torch.dtype) -> Reason | None:
        """None if the engine can run such a model."""

    def require(self, device: torch.device) -> None:  # noqa: B027
        """Raises `Fallback` if the engine is meant for such a device, but this one has to run stock code."""

    def prepare(self, capturing: Capturing | None) -> None:  # noqa: B027
        """Without `capturing`, the engine must make no CUDA graph."""

    def quantized(self, percentage: int, density: int) -> "Engine | None":
        """A lossy engine that shares this one's memory, or None if there is no fp8 here."""
        return None

    @abstractmethod
    def compile(self, graph: fx.Graph) -> Executable:
        """Raises `Fallback` for a graph that has to stay on torch."""

    def adopt(self, kind: Hashable, operation: Operation, inputs: Sequence[torch.Tensor]) -> Operation | None:
        """Another library's pure operation in a form that a graph may call, or None. Those of a `kind` behave alike."""
        return None

    def kernel_for(self, operation: Operation) -> Operation:
        """The engine's own form of one of the registry's operations, for a call outside any graph."""
        return operation

    def eager_mode(self) -> AbstractContextManager[Any]:
        """Around the eager call that a result is checked against."""
        return nullcontext()

    def uncaptured(self) -> AbstractContextManager[Any]:
        """Around block calls that get no captures of their own: they become a full graph, or they are too few."""
        return nullcontext()

    def compile_full_graph(self, graph: fx.Graph) -> Executable:
        """Like `compile`, for a graph that calls this engine's own runners, and has just run at these sizes."""
        raise Fallback(f"the {self.name} engine runs a model block by block")

    def is_captured(self, runner: Runner) -> bool:
        """Whether a full graph's next call only replays a capture, and so looks at none of the model's modules."""
        return False

    def take_notes(self) -> Sequence[str]:
        """What the user should hear about the last calls, such as a fast path that was given up."""
        return ()

    @property
    def was_denied_memory(self) -> bool:
        """Whether the engine has gone without something since it last gave its memory back."""
        return False

    def held_memory(self) -> int:
        """Bytes of device memory that `limit_memory` could give back."""
        return 0

    def spare_memory(self) -> float:
        """Bytes that it may still take."""
        return math.inf

    def limit_memory(self, nbytes: float, copies: float = math.inf) -> None:  # noqa: B027
        """Gives everything back if it holds more than `nbytes`. It copies weights only up to `copies`."""

    def release_memory(self) -> None:  # noqa: B027
        """Gives everything back, and takes nothing until the next limit, when it tries again what it went without."""
