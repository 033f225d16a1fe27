"""A piece that calls live layers. It is captured while they only read weights that stay where they are."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ...graph.lru import LRU
from ...graph.spec import Spec
from ..derived import DerivedWeights, Placement
from . import foreign
from .capture import Capture
from .runner import SHORT_OF_VRAM, CudaExecutable, CudaRunner

_REFUSED = "kernels are launched one by one because a product or the attention cannot run in a CUDA graph"


class _Evicted(Exception):
    pass


class LiveExecutable(CudaExecutable):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.verdicts: LRU[list[bool]] = LRU(16, list)
        """For each kind of layers, whether the piece can be captured with them."""

    def bind(self, derived: DerivedWeights) -> "LiveRunner":
        return LiveRunner(self, derived)


class LiveRunner(CudaRunner):
    _executable: LiveExecutable
    _placement: Placement | None = None
    """That which the captures read."""
    _in_place = False

    def __call__(self, activations: Sequence[Any], weights: Sequence[Tensor]) -> list[Tensor]:
        with self._derived.hold_layers() as placement:
            if placement and placement != self._placement:
                if self._placement:  # Starting by hand again keeps weights that move on every call from being captured.
                    self.release()
                self._placement = placement
            self._in_place = placement is not None
            return super().__call__(activations, weights)

    def _may_use_graphs(self) -> bool:
        return self._in_place

    def _capture(
        self, tensors: list[Tensor], activations: Sequence[Any], weights: Sequence[Tensor], outputs: Sequence[Spec]
    ) -> Capture | None:
        assert self._placement
        try:
            if not (verdict := self._executable.verdicts[self._placement.kind]):
                run = partial(self._run, weights, activations[len(tensors) :])
                found = foreign.can_be_captured(lambda *inputs: run(inputs), tensors)
                self._require_layers()  # A layer that had to fetch its weights says nothing about its kind.
                verdict.append(found)
            if verdict[0]:
                return super()._capture(tensors, activations, weights, outputs)
            self._notes.add(_REFUSED)
        except _Evicted:
            self._notes.add(SHORT_OF_VRAM)
        return None

    @contextmanager
    def _inside(self, around: AbstractContextManager[Any]) -> Iterator[None]:
        """Making room for the capture may have cost a layer its place, and an upload cannot be captured."""
        with around, foreign.launching_by_address():
            self._require_layers()
            yield

    def _require_layers(self) -> None:
        with self._derived.hold_layers() as placement:
            if placement != self._placement:
                raise _Evicted
