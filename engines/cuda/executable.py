"""Runs one subgraph of one block on the GPU, with its cached weight copies and a CUDA graph for each recent size.

The first call at a size launches the kernels eagerly, which also lets the libraries make their plans. The second
launches them eagerly on the static buffers and then captures them. Every later call replays the capture.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.addresses import storage_address
from ...graph.edit import calls
from ...graph.fallback import OUR_FAULT, VRAM_IS_SHORT, Fallback, Note, first_line, is_out_of_memory
from ...graph.interpret import Interpreter, Step
from ...graph.layout import is_channels_last
from ...graph.lru import LRU
from ...graph.spec import Spec, spec
from ..base import Executable
from ..derived import DerivedWeights
from .budget import budget
from .capture import Capturable, Capture
from .constants import lift
from .dispatch import Function, resolve
from .eager import attention_backends
from .fused import add_bias, convolve, modulate, two_level_convolve, two_level_linear
from .kernels import KERNELS
from .plan import Plan
from .switches import switches

MAX_SIZES = 24
SHORT_OF_VRAM = Note("some kernels are launched one by one because VRAM is short", VRAM_IS_SHORT, costs_speed=True)

_TAKE_IMAGES = """convolve convolve_chain narrow_convolve pointwise two_level_convolve upsample_convolve norm_groups
    norm_channels""".split()

_launches_eagerly = ContextVar("launches_eagerly", default=False)


@contextmanager
def eager_launches() -> Iterator[None]:
    """Makes bound graphs launch their kernels eagerly, so that an enclosing full graph can capture the launches."""
    token = _launches_eagerly.set(True)
    try:
        yield
    finally:
        _launches_eagerly.reset(token)


class CudaExecutable(Executable):
    def __init__(
        self,
        graph: fx.Graph,
        plan: Plan,
        kernels: Mapping[Function, Function],
        notes: set[str],
        remarks: Sequence[str] = (),
    ) -> None:
        """Compiles `graph`. Each call adds `remarks`, and any notes of its own, to the engine's `notes`."""
        self.plan, self.notes, self.remarks = plan, notes, remarks
        self.attends = bool(calls(graph, "attention", "wide_attention", "scaled_dot_product_attention"))
        self.has_images = plan.is_full_graph or bool(calls(graph, *_TAKE_IMAGES))
        self.fuses, self.saves_launches = any(map(_is_fusion, graph.nodes)), plan.pays
        self.constants = lift(graph)
        self.interpreter = Interpreter(graph, lambda node: resolve(node, kernels, notes))
        self.outputs = [spec(node) for node in self.interpreter.outputs]
        self.borrowed = [at for at, node in enumerate(self.interpreter.outputs) if "is_borrowed" in node.meta]

    def bind(self, derived: DerivedWeights) -> "CudaBoundGraph":
        return CudaBoundGraph(self, derived)


@dataclass
class _SizeState:
    outputs: Sequence[Spec] | None = None
    """The output specs, which are known once the subgraph has run at this size."""
    tried: bool = False
    capture: Capture | None = None


class CudaBoundGraph:
    _may_use_graphs = True
    """Whether the current call may capture or replay a CUDA graph."""

    def __init__(self, executable: CudaExecutable, derived: DerivedWeights) -> None:
        self._executable, self._derived = executable, derived
        self._device = executable.outputs[0].device
        self.release()
        budget.capture_owners.add(self)
        if executable.plan.is_full_graph:  # It ran while it was recorded.
            self._sizes[switches()].outputs = executable.outputs

    def release(self) -> None:
        self._kept: list[Tensor | None] | None = None
        self._sizes: LRU[_SizeState] = LRU(MAX_SIZES, _SizeState)
        self._notes = set(self._executable.remarks)

    def __call__(self, activations: Sequence[Any], weights: Sequence[Tensor]) -> list[Tensor]:
        plan, on_gpu = self._executable.plan, self._device.type == "cuda"
        with torch.cuda.device(self._device.index if on_gpu else -1):
            if self._kept is None:
                self._cache_constants(weights)
            state = (
                self._sizes[self._key(activations)]
                if on_gpu and plan.capturing and not _launches_eagerly.get()
                else None
            )
            tensors = [x for x in activations if type(x) is not int]
            run = partial(self._run, weights, activations[len(tensors) :])
            outputs = None
            if state and state.outputs and self._may_use_graphs and not state.tried:
                state.tried = True
                outputs = self._run_and_capture(state, run, self._key(activations), tensors)
            if self._notes:
                self._executable.notes.update(self._notes)
            if outputs is not None:
                return outputs
            if state and state.capture and self._may_use_graphs:
                return state.capture(tensors)
            if state and state.tried and plan.is_full_graph:
                raise Fallback("the full graph could not be captured")
            outputs = _unaliased(run(tensors), self._executable.borrowed, [*tensors, *weights])
            if state and not state.outputs:
                state.outputs = [Spec.of(output) for output in outputs]
            return outputs

    def is_captured(self) -> bool:
        """Returns whether the next call replays a capture. This is valid only for a full graph, which has one size."""
        return self._sizes[switches()].capture is not None and not _launches_eagerly.get()

    def _key(self, activations: Sequence[Any]) -> Hashable:
        if self._executable.plan.is_full_graph:
            return switches()
        return (switches(), *[getattr(x, "shape", x) for x in activations])

    def _cache_constants(self, weights: Sequence[Tensor]) -> None:
        constants, derived = self._executable.constants, self._derived
        missing = sum(constant.nbytes for constant in constants if constant.recipe not in derived)
        keep = derived.version is not None and budget.admit_copies(derived, missing)
        if not keep:
            budget.largest_unkept = max(budget.largest_unkept, sum(constant.nbytes for constant in constants))
            if derived.version is not None:
                self._notes.add(
                    Note("weights are re-laid on each call because VRAM is short", VRAM_IS_SHORT, costs_speed=True)
                )
        self._kept = [derived.get(c.recipe, c.sources(weights)) if keep or not c.nbytes else None for c in constants]

    def _run_and_capture(
        self, state: _SizeState, run: Capturable, size: Hashable, tensors: list[Tensor]
    ) -> list[Tensor] | None:
        """Runs eagerly and then captures. Returns the outputs, or None if a capture would not pay or has no room."""
        assert state.outputs
        plan, specs = self._executable.plan, [*map(Spec.of, tensors), *state.outputs]
        nbytes = sum(each.nbytes for each in specs)
        if nbytes > plan.max_io_bytes or not plan.capturing:
            return None
        if not (admitted := budget.admit_capture(specs, plan.temporaries(nbytes) + budget.largest_unkept)):
            if not plan.is_full_graph:
                self._notes.add(SHORT_OF_VRAM)
            return None
        capture = Capture(tensors, state.outputs, admitted[0], has_images=self._executable.has_images)
        outputs = capture.run_eagerly(run, tensors)
        try:
            if self._record(capture, run, size, tensors, plan.capturing(self._device, admitted[1])):
                state.tried, state.capture = True, capture
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self._notes.add(
                Note(
                    f"some kernels are launched one by one because a capture failed: {first_line(error)}",
                    OUR_FAULT,
                    costs_speed=True,
                )
            )
        return outputs

    def _record(
        self,
        capture: Capture,
        run: Capturable,
        size: Hashable,
        tensors: list[Tensor],
        around: AbstractContextManager[Any],
    ) -> bool:
        """Captures `run`. A subclass may decline, and then returns False."""
        with around:
            capture.record(run)
        return True

    def _run(
        self, weights: Sequence[Tensor], sizes: Sequence[int], tensors: Sequence[Tensor], into: Sequence[Tensor] = ()
    ) -> list[Any]:
        pairs = zip(self._executable.constants, self._kept or (), strict=True)
        constants = [c.recipe.function(*c.sources(weights)) if kept is None else kept for c, kept in pairs]
        interpreter = self._executable.interpreter
        call = partial(_call_into, dict(zip(interpreter.outputs, into, strict=True))) if into else None
        with eager_launches(), attention_backends(self._device) if self._executable.attends else nullcontext():
            return interpreter([*tensors, *sizes, *weights, *constants], call)


def _is_fusion(node: fx.Node) -> bool:
    if node.target is add_bias:
        return node.args[2] is not None or len(node.args) > 4
    return node.target in KERNELS and node.target is not convolve


def _call_into(buffers: dict[fx.Node, Tensor], step: Step, args: Any, kwargs: Any) -> Any:
    """Runs one step, writing a block's final residual add directly into its output buffer to save a copy."""
    if step.node.target is modulate and args[1]:
        total = next((buffers.get(user) for user in step.node.users if user.args[1] == 0), None)
        return step.function(*args, out=total)
    buffer = buffers.get(step.node)
    if buffer is not None and step.node.target in (add_bias, two_level_linear, two_level_convolve):
        return step.function(*args, out=buffer)
    if buffer is not None and step.node.target is Tensor.add:
        return torch.add(*args, **kwargs, out=buffer)
    return step.function(*args, **kwargs)


def _unaliased(outputs: list[Tensor], borrowed: Sequence[int], arguments: Sequence[Tensor]) -> list[Tensor]:
    """Clones the outputs that are not dense, or that alias an argument or another output after the passes.

    The outputs at the positions `borrowed` are only read by a graph break, and stay as they are.
    """
    taken = {storage_address(tensor) for tensor in arguments if isinstance(tensor, Tensor)}
    for at, output in enumerate(outputs):
        address = storage_address(output)
        if at not in borrowed and (address in taken or not (output.is_contiguous() or is_channels_last(output))):
            outputs[at] = output.clone(memory_format=torch.contiguous_format)
        taken.add(address)
    return outputs
