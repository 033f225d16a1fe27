"""A program compiled for an engine, and its replay for one block."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from ..engines.base import Executable, Runner
from ..engines.derived import DerivedWeights
from ..graph.fallback import Fallback
from ..graph.program import Break, Piece, Program
from ..graph.spec import Spec
from ..graph.tree import fill, flatten
from .call import OnBreak


class Diverged(Exception):
    """A patch returned something that the later pieces were not recorded for."""


class Recording:
    """Shared by all blocks of one structure."""

    def __init__(
        self, program: Program, compile_piece: Callable[[fx.Graph], Executable], assumptions: Hashable
    ) -> None:
        self.program, self.assumptions = program, assumptions
        self.executables = [compile_piece(step.graph) for step in program.steps if isinstance(step, Piece)]


class Replay:
    def __init__(self, recording: Recording, derived: DerivedWeights) -> None:
        self.recording = recording
        self._runners: list[Runner] = [executable.bind(derived) for executable in recording.executables]

    def __call__(
        self,
        inputs: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        on_break: OnBreak,
        *,
        recorded_layout: bool,
    ) -> Any:
        """The outcome. With `recorded_layout` its tensors have the strides that eager gives them."""
        program = self.recording.program
        values = dict(enumerate(inputs))
        runners = iter(self._runners)
        for index, step in enumerate(program.steps):
            if isinstance(step, Piece):
                made = next(runners)([values[i] for i in step.inputs], [weights[i] for i in step.weights])
                if recorded_layout or index + 1 < len(program.steps):
                    made = [_restride(tensor, program.specs[i]) for tensor, i in zip(made, step.outputs, strict=True)]
            else:
                made = _tensors_from(step, on_break(step.site, fill(step.arguments, values)))
            values.update(zip(step.outputs, made, strict=True))
        return fill(program.result, values)


def _tensors_from(step: Break, result: Any) -> list[torch.Tensor]:
    try:
        returned, tensors = flatten(result)
    except Fallback:
        raise Diverged from None
    found = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
    if returned != step.returned or found != [(spec.shape, spec.dtype, spec.device) for spec in step.specs]:
        raise Diverged
    return tensors


def _restride(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
    if all(size == 1 or a == b for size, a, b in zip(spec.shape, tensor.stride(), spec.stride, strict=True)):
        return tensor
    if 0 in spec.stride:  # An expanded tensor cannot be written to.
        return tensor.contiguous()
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device).copy_(tensor)
