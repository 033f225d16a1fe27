"""One piece of one block on the GPU: its kept weight copies, and its capture if it has one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.interpret import Interpreter, Step
from ...graph.spec import spec
from ..base import Executable
from ..derived import DerivedWeights
from .capture import Capture
from .constants import lift
from .dispatch import Function, resolve
from .fused import add_bias
from .ledger import ledger
from .plan import plan


class CudaExecutable(Executable):
    def __init__(
        self,
        graph: fx.Graph,
        kernels: Mapping[Function, Function],
        notes: set[str],
        remarks: Sequence[str],
        may_capture: Callable[[], bool],
    ) -> None:
        """Each call adds `remarks`, and any of its own, to the engine's `notes`."""
        self.plan = plan(graph)
        self.constants = lift(graph)
        self.interpreter = Interpreter(graph, lambda node: resolve(node, kernels, notes))
        self.outputs = [spec(node) for node in self.interpreter.outputs]
        self.notes, self.remarks, self.may_capture = notes, remarks, may_capture

    def bind(self, derived: DerivedWeights) -> "CudaRunner":
        return CudaRunner(self, derived)


class CudaRunner:
    def __init__(self, executable: CudaExecutable, derived: DerivedWeights) -> None:
        self._executable, self._derived = executable, derived
        self._device = executable.outputs[0].device
        self._version: Hashable = None
        self.release()
        ledger.holders.add(self)

    def release(self) -> None:
        self._kept: list[Tensor | None] | None = None
        self._capture: Capture | None = None
        self._notes = set(self._executable.remarks)

    def __call__(self, activations: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        with torch.cuda.device(self._device.index if self._device.type == "cuda" else -1):
            if self._kept is None:
                self._prepare(activations, weights)
            elif self._version != self._derived.version:
                self._refresh(weights)
            self._executable.notes.update(self._notes)
            if self._capture:
                return self._capture(activations)
            return _owned(self._run(weights, activations), activations, weights)

    def _prepare(self, activations: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        executable, derived = self._executable, self._derived
        ledger.renew_if_worn()
        missing = sum(constant.nbytes for constant in executable.constants if constant.key not in derived)
        keep = derived.version is not None and ledger.admit_copies(derived, missing)
        if derived.version is not None and not keep:
            self._notes.add("weights are re-laid on each call because VRAM is short")
        self._version = derived.version
        self._kept = [
            derived.get(c.key, partial(c.compute, weights)) if keep or not c.nbytes else None
            for c in executable.constants
        ]
        if self._device.type == "cuda" and executable.plan.worth_capturing and executable.may_capture():
            temporaries = executable.plan.temporaries + (0 if keep else missing)
            if workspace := ledger.admit_capture(self._device, executable.plan.edges, temporaries):
                self._capture = Capture(partial(self._run, weights), activations, executable.outputs, workspace)
            else:
                self._notes.add("some kernels are launched one by one because VRAM is short")

    def _refresh(self, weights: Sequence[Tensor]) -> None:
        for constant, kept in zip(self._executable.constants, self._kept or (), strict=True):
            if kept is not None and constant.nbytes:
                self._derived.get(constant.key, partial(constant.compute, weights))
        self._version = self._derived.version

    def _run(
        self, weights: Sequence[Tensor], activations: Sequence[Tensor], into: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        pairs = zip(self._executable.constants, self._kept or (), strict=True)
        constants = [constant.compute(weights) if kept is None else kept for constant, kept in pairs]
        interpreter = self._executable.interpreter
        call = partial(_call_into, dict(zip(interpreter.outputs, into, strict=True))) if into else None
        return interpreter([*activations, *weights, *constants], call)


def _call_into(buffers: dict[fx.Node, Tensor], step: Step, args: Any, kwargs: Any) -> Any:
    """Blocks end in a sum, which can just as well be written where it is wanted."""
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
