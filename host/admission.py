"""Decides whether a model call is accelerated or left to stock. `accelerator.py` then runs it."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..deploy.cycle.block import TRANSIENT
from ..deploy.guards.trust import Trust
from ..deploy.report import Report
from ..engines.base import Engine
from ..graph.fallback import TOO_SMALL, VRAM_IS_SHORT, Fallback, Note, Reason
from ..register_comfy import gguf
from . import pace
from .models.family import Family
from .tokens import count_tokens
from .vram import budget

_TRAINING = Reason(
    "it is being trained, or gradients are switched on",
    summary="A node is training this model, which OneDiff leaves to ComfyUI.",
)
_NO_GRAPHS = Reason(
    "a flag of ComfyUI switches CUDA graphs off, and at this size nothing is gained without them",
    summary="ComfyUI was started with --disable-cuda-graphs or --disable-comfy-compiler, which leaves "
    "nothing to gain at this size.",
)
_NO_VRAM_FOR_GRAPHS = Reason(
    "VRAM is too short for graphs, and at this size nothing is gained without them",
    "free some VRAM",
    summary=VRAM_IS_SHORT,
)
_CPU_BOUND_LAYERS = Reason(
    "its layers are another pack's, and at this size this GPU would only wait for our work between them",
    summary=TOO_SMALL,
)
_CPU_BOUND_BLOCKS = Reason(
    "it has a Python patch for every block, and at this size this GPU would only wait for the CPU", summary=TOO_SMALL
)


@dataclass(frozen=True)
class Pacing:
    """The inputs from which `pace.py` decides whether a denoising step would be CPU-bound."""

    conditioning: Mapping[str, Any] = field(default_factory=dict)
    """The call's keyword arguments, whose reference images add tokens."""
    patched_slots: Collection[str] = ()
    """The block slots that hold an opaque patch."""


@dataclass(frozen=True)
class Request:
    """One call of the method `method` of the network `root`, on the input `x`."""

    root: nn.Module
    x: Tensor
    version: Hashable
    """The weight version, which changes with each run and each load of the weights."""
    dynamic: bool
    """Whether dynamic VRAM holds the weights."""
    activations: Callable[[], float]
    """A function that estimates the free VRAM that the call needs, in bytes."""
    method: str = "forward"
    pacing: Pacing | None = None
    """The inputs of the CPU-bound checks. If None, the call is accelerated however small it is."""
    proxy_method: Any = None
    """The bound method, if the caller can run it on a proxy."""
    untrusted: Reason | None = None
    """The caller's own reason not to use a proxy, if it has found untrusted code."""


class Admission:
    """One model's decisions for the current run. A method that refuses a call raises `Fallback`."""

    def __init__(self, family: Family, engine: Engine, device: torch.device, trust: Trust) -> None:
        self._family, self._engine, self._device, self._trust = family, engine, device, trust
        self.allowance = budget.NOTHING
        self._refusal: Reason | None = None
        """The reason that the rest of the run is left to stock, if any."""

    def start_run(self, request: Request, report: Report) -> None:
        """Sets the VRAM allowance, and leaves the run to stock if the GPU would only wait for our graph breaks."""
        root, pacing = request.root, request.pacing
        self.allowance = budget.allow(self._engine, self._family.name, root, request.x.device, request.activations())
        report.graphs_are_off = self._engine.graphs_are_off
        unconverted = {layer: reason for layer in root.modules() if (reason := gguf.refusal(layer))}
        report.notes.update(map(_gguf_note, unconverted.values()))
        self._refusal = None
        if pacing:
            sizes, slots = (root, _tokens(request), self._device), pacing.patched_slots
            if slots and pace.waits_for_a_patch(*sizes, self._family.is_block, slots):
                self._refusal = _CPU_BOUND_BLOCKS
            elif pace.waits_for_foreign_layers(*sizes, self._trust, unconverted):
                self._refusal = _CPU_BOUND_LAYERS

    def check_run(self) -> None:
        if self._refusal:
            raise Fallback(self._refusal)

    def check_graphs(self, request: Request) -> None:
        """Refuses a small call that can have no CUDA graphs, since eager launches would be slower than stock."""
        has_graphs = self.allowance.graphs and not self._engine.graphs_are_off
        if request.pacing and not has_graphs and pace.has_few_tokens(_tokens(request), self._device):
            raise Fallback(_NO_GRAPHS if self.allowance.graphs else _NO_VRAM_FOR_GRAPHS)

    def reason_against_proxy(self, request: Request) -> Reason | None:
        """Returns a reason not to run the model's code on a proxy if any of that code is untrusted, or else None."""
        subject, trust = f"the {self._family.name}'s forward", self._trust
        helpers = [trust.check_function(helper, subject) for helper in self._family.helpers()]
        own = trust.check_method(request.root, request.proxy_method, subject)
        return next(filter(None, [request.untrusted, own, *helpers]), None)

    def stop_if_nothing_replays(self, report: Report) -> None:
        """Leaves the rest of the run to stock if no block has replayed and no fallback is transient.

        Redirection would only cost time and disable ComfyUI's allocation recorder.
        """
        if not (report.replays or report.reasons.keys() & TRANSIENT):
            self._refusal = next(iter(report.reasons))


def check_inference() -> None:
    """Refuses training. ComfyUI's flag also covers the no-grad forward passes of a checkpointed training step."""
    import comfy.model_management as manager

    if torch.is_grad_enabled() or getattr(manager, "in_training", False):
        raise Fallback(_TRAINING)


def _tokens(request: Request) -> float:
    return count_tokens(request.root, request.x, request.pacing.conditioning if request.pacing else {})


def _gguf_note(reason: Reason) -> str:
    text = f"GGUF layers run as Python because {reason}"
    return Note(text, reason.summary) if reason.summary else text
