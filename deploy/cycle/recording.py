"""A program compiled for an engine, and its replay for one block."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import fx

from ...engines.base import BoundGraph, Executable
from ...engines.derived import DerivedWeights
from ...graph.bindings import Bindings
from ...graph.fallback import Fallback
from ...graph.program import Break, Program, Subgraph
from ...graph.sizes import Diverged, Formula, evaluate, free_shape
from ...graph.spec import Spec
from ...graph.tree import fill, flatten
from ..call import OnBreak
from ..guards.watch import Watch
from ..weights.addresses import PLAIN_TENSORS

RunSubgraph = Callable[[Subgraph, BoundGraph, list[Any], list[torch.Tensor]], list[torch.Tensor]]

_CHECKED_SIZES, _MAX_TRIED_SIZES = 2, 8


class Recording:
    """A program with its subgraphs compiled. All blocks of one structure share it."""

    def __init__(
        self,
        program: Program,
        compile: Callable[[fx.Graph], Executable],
        assumptions: Hashable,
        bindings: Bindings,
        written: tuple[int, ...] = (),
    ) -> None:
        """`written` are the positions of the inputs that the block writes to."""
        self.program, self.assumptions, self.bindings, self.written = program, assumptions, bindings, written
        self.has_breaks = any(isinstance(step, Break) for step in program.steps)
        self.executables = [compile(step.graph) for step in program.steps if isinstance(step, Subgraph)]
        self.checks = 0
        """The number of input shapes at which the recording has matched eager."""
        self.tried: set[Hashable] = set()

    def is_due_for_a_check(self, shapes: Hashable) -> bool:
        """Returns whether to compare this call with eager. A second shape exposes a size recorded as a constant."""
        return self.program.any_size and self.checks < _CHECKED_SIZES and shapes not in self.tried

    def begin_check(self, inputs: Sequence[Any], shapes: Hashable) -> None:
        """Counts a check at `shapes`, or raises `Diverged` if its eager call would probably be wasted.

        That is so if `inputs` violate a leading condition, or if many sizes have violated one inside a subgraph.
        """
        for condition in takewhile(lambda step: isinstance(step, Formula), self.program.steps):
            evaluate(condition, inputs)
        if len(self.tried) >= _MAX_TRIED_SIZES:
            raise Diverged
        self.tried.add(shapes)


class Replay:
    """A recording bound to one block. Calling it runs the subgraphs, size conditions and graph breaks in order."""

    def __init__(self, recording: Recording, derived: DerivedWeights) -> None:
        self.program, self.bindings, self.derived = recording.program, recording.bindings, derived
        self.watches: Sequence[Watch] = ()
        """For each graph break, the watch on the modules that run between it and the next."""
        self.shape_traces: deque[Hashable] = deque(maxlen=_MAX_TRIED_SIZES)
        """The `Journal.shape_trace` of each recent replay that ran to its end."""
        self.reads_weights = any(step.weights for step in self.program.steps if isinstance(step, Subgraph))
        self.bound_graphs: list[BoundGraph] = [executable.bind(derived) for executable in recording.executables]

    def __call__(
        self,
        inputs: Sequence[Any],
        weights: Sequence[torch.Tensor],
        on_break: OnBreak,
        *,
        recorded_layout: bool,
        run_subgraph: RunSubgraph = lambda subgraph, bound_graph, activations, weights: bound_graph(
            activations, weights
        ),
    ) -> Any:
        """Runs the program and returns its outputs. With `recorded_layout`, they have eager's stride order."""
        program = self.program
        values = dict(enumerate(inputs))
        bound_graphs = iter(self.bound_graphs)
        for index, step in enumerate(program.steps):
            if isinstance(step, Subgraph):
                activations = [values[i] for i in step.inputs] + [evaluate(size, values) for size in step.sizes]
                made = run_subgraph(step, next(bound_graphs), activations, [weights[i] for i in step.weights])
                del activations
                if recorded_layout or index + 1 < len(program.steps):
                    made = [
                        _restride(tensor, program.specs.get(i)) for tensor, i in zip(made, step.outputs, strict=True)
                    ]
            elif isinstance(step, Break):
                made = _tensors_from(step, on_break(step.site, fill(step.arguments, values)), program.any_size)
            else:
                evaluate(step, values)
                continue
            values.update(zip(step.outputs, made, strict=True))
            del made
            for number in step.expired:
                del values[number]
        return fill(program.result, values)


def _tensors_from(step: Break, result: Any, any_size: bool) -> list[torch.Tensor]:
    try:
        returned, tensors = flatten(result)
    except Fallback:
        raise Diverged from None
    form: Any = free_shape if any_size else tuple
    found, wanted = ([(form(each.shape), each.dtype, each.device) for each in group] for group in (tensors, step.specs))
    if returned != step.returned or found != wanted or any(type(each) not in PLAIN_TENSORS for each in tensors):
        raise Diverged
    return tensors


def _restride(tensor: torch.Tensor, spec: Spec | None) -> torch.Tensor:
    if spec is None:
        return tensor
    order = sorted(range(tensor.ndim), key=lambda axis: -spec.stride[axis])
    if 0 in spec.stride or order == sorted(order):  # An expanded tensor cannot be written to.
        return tensor.contiguous()
    if tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=spec.dtype, device=spec.device).copy_(tensor)
