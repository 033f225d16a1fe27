"""The contract between a deployable module and an engine.

An engine is given one subgraph of a recording as a `torch.fx.Graph`:

- Placeholders come first: the activations, then the weights. A weight's `meta["weight"]` is its name in the block.
  For an engine with `calls_layers`, a weight may be a layer, which has no spec and is only passed to `call_layer`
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

BoundGraph = Callable[[Sequence[Any], Sequence[torch.Tensor]], list[torch.Tensor]]
"""A compiled graph bound to one block. It takes the activations and the weights, and returns the outputs.

The outputs belong to the caller, and no later call touches them. Images and videos may be channels last;
the others are contiguous. The activations may have any strides. The callable keeps no reference to its arguments.
"""

Operation = Callable[..., list[torch.Tensor]]

Capturing = Callable[[torch.device, int], AbstractContextManager[Any]]
"""Returns the host's context manager for a capture that allocates the given number of new bytes."""

TOO_LARGE = Reason("its tensors are so large that the GPU never waits for the host")
"""The reason given when a call is too large for a full graph. Retrying cannot change it."""


class Executable(ABC):
    """A compiled graph, shared by all blocks of one structure."""

    fuses = True
    saves_launches = True
    """Whether a CUDA graph is worth capturing at the recorded size."""
    needs_warm_up = False
    """Whether the graph calls code that needs a warm-up run before capture, which keeps it out of a full graph."""

    @abstractmethod
    def bind(self, derived: DerivedWeights) -> BoundGraph:
        """Binds the graph to one block. The caller drops the result as soon as one of that block's weights moves."""


class Engine(ABC):
    name: str
    lossy = False
    any_size = False
    """Whether a compiled graph takes other sizes than the recorded ones."""
    calls_layers = False
    """Whether a graph may call a layer as one opaque operation, instead of reading its weights."""

    @property
    def full_graphs(self) -> bool:
        """Whether whole model calls currently run as one graph."""
        return False

    @property
    def graphs_are_off(self) -> bool:
        """Whether the engine's CUDA graphs are disabled, by the host's flag or for lack of memory."""
        return False

    @abstractmethod
    def why_unavailable(self, device: torch.device, dtype: torch.dtype) -> Reason | None:
        """Returns why the engine cannot run a model of this device and dtype, or None if it can."""

    def require(self, device: torch.device) -> None:  # noqa: B027
        """Raises `Fallback` if the engine supports this type of device but cannot run on this particular one."""

    def prepare(self, capturing: Capturing | None) -> None:  # noqa: B027
        """Sets the context manager that wraps each capture. None forbids CUDA graphs."""

    def quantized(self, percentage: int, density: int) -> "Engine | None":
        """Returns a lossy fp8 engine that shares this engine's memory, or None if fp8 is unsupported."""
        return None

    @abstractmethod
    def compile(self, graph: fx.Graph) -> Executable:
        """Compiles a subgraph. Raises `Fallback` if the subgraph has to run eagerly."""

    def adopt(self, kind: Hashable, operation: Operation, inputs: Sequence[torch.Tensor]) -> Operation | None:
        """Wraps another library's pure operation so that a graph can call it, or returns None if none can.

        Operations of the same `kind` are assumed to behave alike.
        """
        return None

    def kernel_for(self, operation: Operation) -> Operation:
        """Returns the engine's implementation of a registered operation, for a call outside any graph."""
        return operation

    def eager_mode(self) -> AbstractContextManager[Any]:
        """Returns the context manager for the eager reference call that a compiled result is checked against."""
        return nullcontext()

    def uncaptured(self) -> AbstractContextManager[Any]:
        """Returns a context manager in which blocks are not captured: they join a full graph, or run too seldom."""
        return nullcontext()

    def compile_full_graph(self, graph: fx.Graph) -> Executable:
        """Compiles a whole model call, whose nodes call this engine's bound graphs. It has just run at these sizes."""
        raise Fallback(f"the {self.name} engine runs a model block by block")

    def is_captured(self, bound: BoundGraph) -> bool:
        """Returns whether a full graph's next call is a pure replay, which touches none of the model's modules."""
        return False

    def take_notes(self) -> Sequence[str]:
        """Returns and clears the notes for the user about recent calls, such as a fast path that was given up."""
        return ()

    @property
    def was_denied_memory(self) -> bool:
        """Whether the memory limit has refused an allocation since the engine last released its memory."""
        return False

    def held_memory(self) -> int:
        """Returns the bytes of device memory that `limit_memory` could free."""
        return 0

    def spare_memory(self) -> float:
        """Returns the bytes that the engine may still allocate."""
        return math.inf

    def limit_memory(self, nbytes: float, copies: float = math.inf) -> None:  # noqa: B027
        """Limits the engine to `nbytes`, and frees everything if it holds more. Weight copies stop at `copies`."""

    def release_memory(self) -> None:  # noqa: B027
        """Frees everything and allocates nothing until the next `limit_memory`, which retries what was refused."""
