"""A piece that calls live layers or comfy-kitchen's kernels. It is captured while their weights stay where they are.

A library may keep scratch memory for each stream and replace it when a product needs more, as comfy-kitchen does for
int8. So each size is rehearsed on the captures' stream first, and every capture from before a rehearsal is made again.
"""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.edit import is_call
from ...graph.effects import name_of
from ...graph.fallback import Note
from ...graph.lru import LRU
from ...register_comfy import kitchen
from ..derived import DerivedWeights, Placement
from . import foreign
from .budget import budget
from .capture import Capturable, Capture
from .executable import MAX_SIZES, SHORT_OF_VRAM, CudaBoundGraph, CudaExecutable

_MAX_KINDS = 512
"""In a checkpoint of mixed precision each block can be a kind, and forgetting one would cost all their captures."""
_REFUSED = Note(
    "kernels are launched one by one because a product or the attention cannot run in a CUDA graph",
    "Its quantised layers or the chosen attention allow only a part of the speed-up.",
    costs_speed=True,
)

_rehearsals = 0


def needs_rehearsal(graph: fx.Graph) -> bool:
    """Whether the graph runs code that may keep scratch memory or wait for the GPU.

    comfy-kitchen's rotations and modulated norms do neither, so they are spared the trial.
    """
    kernels = [name_of(node.target) for node in graph.nodes if kitchen.is_operation(node.target)]
    has_layers = any(is_call(node, "call_layer", "produce_weight") for node in graph.nodes)
    return has_layers or any("rope" not in name and "adaln" not in name for name in kernels)


class LiveExecutable(CudaExecutable):
    needs_rehearsal = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.verdicts: LRU[bool | None] = LRU(_MAX_KINDS, lambda: None)
        """For each kind of layers, whether the piece can be captured with them."""
        self.rehearsed: LRU[set[Hashable]] = LRU(MAX_SIZES, set)
        """For each size, the kinds."""

    def bind(self, derived: DerivedWeights) -> "LiveBoundGraph":
        return LiveBoundGraph(self, derived)


class LiveBoundGraph(CudaBoundGraph):
    _executable: LiveExecutable
    _placement: Placement | None = None
    """The layers' addresses when the captures were made."""
    _rehearsals = 0

    def __call__(self, activations: Sequence[Any], weights: Sequence[Tensor]) -> list[Tensor]:
        with self._derived.pin_layers() if budget.admits_captures else nullcontext() as placement:
            if placement and placement != self._placement:
                if self._placement:  # Starting by hand again keeps weights that move on every call from being captured.
                    self.release()
                self._placement = placement
            self._may_use_graphs = placement is not None
            self._drop_earlier_captures()
            return super().__call__(activations, weights)

    def _drop_earlier_captures(self) -> None:
        if self._rehearsals != _rehearsals:
            self._rehearsals = _rehearsals
            for state in self._sizes.values():
                state.tried, state.capture = False, None

    def _record(
        self,
        capture: Capture,
        run: Capturable,
        size: Hashable,
        tensors: list[Tensor],
        around: AbstractContextManager[Any],
    ) -> bool:
        is_capturable = self._rehearse(run, size, tensors, capture.workspace.stream)
        if is_capturable:
            with around, foreign.launching_by_address():
                if self._layers_are_in_place():  # Making room may have evicted one, and an upload cannot be captured.
                    return super()._record(capture, run, size, tensors, nullcontext())
        self._notes.add(_REFUSED if is_capturable is False else SHORT_OF_VRAM)
        return False

    def _rehearse(
        self, program: Capturable, size: Hashable, tensors: list[Tensor], stream: torch.cuda.Stream
    ) -> bool | None:
        """Returns whether the subgraph can be captured, or None if a layer was evicted during the trial run."""
        global _rehearsals
        assert self._placement
        kind, rehearsed = self._placement.kind, self._executable.rehearsed[size]
        verdict = self._executable.verdicts[kind]
        if verdict is not None and (kind in rehearsed or not verdict):
            return verdict
        _rehearsals += 1
        self._drop_earlier_captures()
        if verdict:
            foreign.run_on(stream, lambda: program(tensors, ()))
        found = verdict or foreign.can_be_captured(lambda *inputs: program(inputs, ()), tensors, stream)
        if not self._layers_are_in_place():  # A layer that had to fetch its weights says nothing about its kind.
            return None
        self._executable.verdicts[kind] = found
        rehearsed.add(kind)
        return found

    def _layers_are_in_place(self) -> bool:
        with self._derived.pin_layers() as placement:
            return placement == self._placement
