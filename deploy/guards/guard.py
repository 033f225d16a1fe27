"""Detects any change to a block's attributes, children, hooks and classes since it was recorded."""

from collections.abc import Collection
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ...graph.fallback import Reason
from ...graph.tree import tensors_in
from ..context import Policy
from ..weights.addresses import PLAIN_TENSORS, Weights, elsewhere
from .edits import Attributes
from .structure import Describer, intern
from .trust import HOOKS
from .watch import Watch

_GRADIENTS = Reason(
    "gradients are needed",
    "call it under torch.no_grad",
    summary="A node is computing gradients with this model, which OneDiff leaves to ComfyUI.",
)


class Guard:
    """A snapshot of a block's Python state. It does not cover weights (`Weights`) or global functions (`Bindings`).

    `structure` is the block's part of the cache key, and `reason` says why it must not be recorded, if so.
    """

    def __init__(self, modules: dict[str, nn.Module], policy: Policy, called: Collection[nn.Module] = ()) -> None:
        """`modules` are a block and the descendants that it reads, by path. Of `called`, only classes are guarded."""
        self._by_path, self._ignored, self._modules = modules, policy.loader_state, [*modules.values(), *called]
        self._classes = list(map(type, self._modules))
        describer = Describer({*policy.loader_state, "training"})
        described = [
            (path, describer.module(module), module.training and not policy.ignores_training(module))
            for path, module in modules.items()
        ]
        self.structure = intern((*described, *[describer.kind(type(layer)) for layer in called]))
        self._containers = describer.containers
        states = list(map(vars, modules.values()))
        tables = [state[name] for state in states for name in ("_modules", *HOOKS)]
        self._watch = Watch(states, [*describer.containers, *tables], policy.loader_state)
        self.reason = policy.trust.check_classes(describer.classes) or policy.check_modules(self._modules)

    @cached_property
    def attributes(self) -> Attributes:
        """The snapshot for undoing edits. The first access must happen while the guard holds."""
        return Attributes(self._by_path, self._ignored, self._containers)

    def holds(self) -> bool:
        return self._watch.holds() and list(map(type, self._modules)) == self._classes


def check_call_conditions(inputs: list[torch.Tensor], tensors: list[torch.Tensor], weights: Weights) -> Reason | None:
    """Returns a reason to fall back that depends on the call, such as autocast. `tensors` are those of `weights`."""
    if not inputs or any(type(tensor) not in PLAIN_TENSORS for tensor in inputs):
        return Reason("its inputs are not plain tensors")
    device = inputs[0].device
    if weights.devices - {device} or any(tensor.device != device for tensor in inputs):
        return elsewhere(device)
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return Reason(
            "a global torch hook is set",
            summary="Another pack, such as a profiler, watches every model, so this one keeps its usual speed.",
        )
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return Reason(
            "it is called inside somebody else's CUDA graph",
            summary="Another node already speeds this model up in its own way.",
        )
    if torch.is_autocast_enabled(device.type):
        return Reason(
            "autocast is on", summary="Another node runs this model in mixed precision, which OneDiff does not support."
        )
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *tensors)):
        return _GRADIENTS
    return None


def check_gradients(model: nn.Module, arguments: Any) -> Reason | None:
    """Returns a reason to run a training step wholly as stock: checkpointing must recompute the same forward."""
    tensors = chain(tensors_in(arguments), model.parameters()) if torch.is_grad_enabled() else ()
    return _GRADIENTS if any(tensor.requires_grad for tensor in tensors) else None
