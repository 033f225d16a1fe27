"""Runs subgraphs with called layers or comfy-kitchen kernels, and captures them while their weights do not move.

A library may keep scratch memory per stream and reallocate it when a GEMM needs more, as comfy-kitchen does for int8.
So each size is first warmed up on the capture stream, and every capture from before a warm-up is made again.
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
"""The capacity of the `capturable` cache.

In a mixed-precision checkpoint each block can have its own `Placement.kind`. Evicting one would force a new warm-up,
which drops every capture.
"""
_NOT_CAPTURABLE = Note(
    "kernels are launched one by one because a GEMM or the attention cannot run in a CUDA graph",
    "Its quantised layers or the chosen attention allow only a part of the speed-up.",
    costs_speed=True,
)

_warm_up_count = 0


def needs_warm_up(graph: fx.Graph) -> bool:
    """Returns whether the graph runs code that may keep scratch memory or synchronise with the GPU.

    comfy-kitchen's RoPE and AdaLN kernels do neither, so they need no warm-up.
    """
    kernels = [name_of(node.target) for node in graph.nodes if kitchen.is_operation(node.target)]
    has_layers = any(is_call(node, "call_layer", "produce_weight") for node in graph.nodes)
    return has_layers or any("rope" not in name and "adaln" not in name for name in kernels)


class CalledLayersExecutable(CudaExecutable):
    needs_warm_up = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.capturable: LRU[bool | None] = LRU(_MAX_KINDS, lambda: None)
        """For each `Placement.kind`, whether the subgraph can be captured with such layers, or None if untested."""
        self.warmed_up: LRU[set[Hashable]] = LRU(MAX_SIZES, set)
        """For each size, the `Placement.kind`s that have been warmed up."""

    def bind(self, derived: DerivedWeights) -> "CalledLayersBoundGraph":
        return CalledLayersBoundGraph(self, derived)


class CalledLayersBoundGraph(CudaBoundGraph):
    _executable: CalledLayersExecutable
    _placement: Placement | None = None
    """The layers' addresses when the captures were made."""
    _warm_up_count = 0

    def __call__(self, activations: Sequence[Any], weights: Sequence[Tensor]) -> list[Tensor]:
        with self._derived.pin_layers() if budget.admits_captures else nullcontext() as placement:
            if placement and placement != self._placement:
                if self._placement:  # Restart with eager launches, so weights that keep moving are never captured.
                    self.release()
                self._placement = placement
            self._may_use_graphs = placement is not None
            self._drop_earlier_captures()
            return super().__call__(activations, weights)

    def _drop_earlier_captures(self) -> None:
        if self._warm_up_count != _warm_up_count:
            self._warm_up_count = _warm_up_count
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
        is_capturable = self._warm_up(run, size, tensors, capture.workspace.stream)
        if is_capturable:
            with around, foreign.launching_by_address():
                if self._layers_are_in_place():  # Freeing VRAM may have evicted one, and uploads cannot be captured.
                    return super()._record(capture, run, size, tensors, nullcontext())
        self._notes.add(_NOT_CAPTURABLE if is_capturable is False else SHORT_OF_VRAM)
        return False

    def _warm_up(
        self, program: Capturable, size: Hashable, tensors: list[Tensor], stream: torch.cuda.Stream
    ) -> bool | None:
        """Returns whether the subgraph can be captured, or None if a layer was evicted during the warm-up."""
        global _warm_up_count
        assert self._placement
        kind, warmed_up = self._placement.kind, self._executable.warmed_up[size]
        known = self._executable.capturable[kind]
        if known is not None and (kind in warmed_up or not known):
            return known
        _warm_up_count += 1
        self._drop_earlier_captures()
        if known:
            foreign.run_on(stream, lambda: program(tensors, ()))
        found = known or foreign.can_be_captured(lambda *inputs: program(inputs, ()), tensors, stream)
        if not self._layers_are_in_place():  # A layer that had to fetch its weights says nothing about its kind.
            return None
        self._executable.capturable[kind] = found
        warmed_up.add(kind)
        return found

    def _layers_are_in_place(self) -> bool:
        with self._derived.pin_layers() as placement:
            return placement == self._placement
