"""One piece of one block on the GPU: its kept weight copies, and its capture if it has one."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.fallback import Fallback
from ...graph.interpret import Interpreter, Step
from ...graph.spec import spec
from ..base import Executable
from ..derived import DerivedWeights
from .budget import budget
from .capture import Capture
from .constants import lift
from .dispatch import Function, resolve
from .fused import add_bias
from .plan import Plan

_nested = ContextVar("nested", default=False)
"""Whether the caller is a full graph, whose capture includes this runner's launches."""


class CudaExecutable(Executable):
    def __init__(
        self,
        graph: fx.Graph,
        plan: Plan,
        kernels: Mapping[Function, Function],
        notes: set[str],
        remarks: Sequence[str] = (),
    ) -> None:
        """Each call adds `remarks`, and any of its own, to the engine's `notes`."""
        self.plan, self.notes, self.remarks = plan, notes, remarks
        self.constants = lift(graph)
        self.interpreter = Interpreter(graph, lambda node: resolve(node, kernels, notes))
        self.outputs = [spec(node) for node in self.interpreter.outputs]

    def bind(self, derived: DerivedWeights) -> "CudaRunner":
        return CudaRunner(self, derived)


class CudaRunner:
    def __init__(self, executable: CudaExecutable, derived: DerivedWeights) -> None:
        self._executable, self._derived = executable, derived
        self._device = executable.outputs[0].device
        self.release()
        budget.holders.add(self)

    def release(self) -> None:
        self._kept: list[Tensor | None] | None = None
        self._capture: Capture | None = None
        self._calls = 0
        self._notes = set(self._executable.remarks)

    def __call__(self, activations: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        plan, on_gpu, outermost = self._executable.plan, self._device.type == "cuda", not _nested.get()
        self._calls += outermost
        due = on_gpu and outermost and self._calls == plan.capture_on_call
        with torch.cuda.device(self._device.index if on_gpu else -1):
            if due:
                budget.renew_if_worn()
            if self._kept is None:
                self._keep_constants(weights)
            if due:
                self._try_to_capture(activations, weights)
            if self._notes:
                self._executable.notes.update(self._notes)
            if self._capture and outermost:
                return self._capture.outputs() if due else self._capture(activations)
            if plan.only_captured and on_gpu:
                raise Fallback("there is no room for a full graph")
            return _owned(self._run(weights, activations), activations, weights)

    def _keep_constants(self, weights: Sequence[Tensor]) -> None:
        constants, derived = self._executable.constants, self._derived
        missing = sum(constant.nbytes for constant in constants if constant.recipe not in derived)
        keep = derived.version is not None and budget.admit_copies(derived, missing)
        if derived.version is not None and not keep:
            self._notes.add("weights are re-laid on each call because VRAM is short")
        self._kept = [derived.get(c.recipe, c.sources(weights)) if keep or not c.nbytes else None for c in constants]

    def _try_to_capture(self, activations: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        executable = self._executable
        pairs = zip(executable.constants, self._kept or (), strict=True)
        temporaries = executable.plan.temporaries + sum(constant.nbytes for constant, kept in pairs if kept is None)
        if workspace := budget.admit_capture(self._device, executable.plan.edges, temporaries):
            self._capture = Capture(partial(self._run, weights), activations, executable.outputs, workspace)
        elif not executable.plan.only_captured:
            self._notes.add("some kernels are launched one by one because VRAM is short")

    def _run(self, weights: Sequence[Tensor], activations: Sequence[Tensor], into: Sequence[Tensor] = ()) -> list[Any]:
        pairs = zip(self._executable.constants, self._kept or (), strict=True)
        constants = [c.recipe.function(*c.sources(weights)) if kept is None else kept for c, kept in pairs]
        interpreter = self._executable.interpreter
        call = partial(_call_into, dict(zip(interpreter.outputs, into, strict=True))) if into else None
        token = _nested.set(True)
        try:
            return interpreter([*activations, *weights, *constants], call)
        finally:
            _nested.reset(token)


def _call_into(buffers: dict[fx.Node, Tensor], step: Step, args: Any, kwargs: Any) -> Any:
    """Writes a block's final sum straight into its output buffer, which saves a copy."""
    buffer = buffers.get(step.node)
    if buffer is not None and step.node.target is add_bias:
        return step.function(*args, out=buffer)
    if buffer is not None and step.node.target is Tensor.add:
        return torch.add(*args, **kwargs, out=buffer)
    return step.function(*args, **kwargs)


def _owned(outputs: list[Tensor], activations: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """The passes remove copies, so an output may be a view of an argument or of another output."""
    taken = {tensor.untyped_storage().data_ptr() for tensor in (*activations, *weights)}
    owned = []
    for output in outputs:
        address = output.untyped_storage().data_ptr()
        dense = output.is_contiguous() or (output.ndim == 4 and output.is_contiguous(memory_format=torch.channels_last))
        owned.append(output if dense and address not in taken else output.clone(memory_format=torch.contiguous_format))
        taken.add(address)
    return owned
