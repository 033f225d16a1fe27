"""Ties one block to the guard, the weights and the layer modes that its replays were built for."""

import logging
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...engines.derived import DerivedWeights
from ...graph.fallback import OUR_FAULT, VRAM_IS_SHORT, Fallback, Reason, Untrusted, first_line, is_out_of_memory
from ...graph.recorder import Recorder
from ...register_comfy.pure_ops import is_pure
from ...register_comfy.sources import has_a_pure_forward
from ..context import Context
from ..guards.guard import Guard, check_call_conditions
from ..guards.trust import added_code
from ..weights.addresses import Weights
from ..weights.layer_modes import LayerModes
from .recording import Recording, Replay

log = logging.getLogger("onediff_comfy")

OUT_OF_MEMORY = Reason("the engine ran out of memory", summary=VRAM_IS_SHORT)
_KEEPS_STATE = Reason("the block changes its own state when it is called")


class Binding:
    """One block's guard, weights, layer modes and replays. `bind` revalidates them on every call.

    Recordings are shared between equal blocks. Whatever depends on a particular module lives here.
    """

    guard: Guard
    layers: LayerModes
    weights: Weights
    """`guard`, `layers` and `weights` exist once `bind` has returned."""

    def __init__(self, module: nn.Module, context: Context, *, is_inner: bool = False, is_model: bool = False) -> None:
        """`is_inner` marks a redirected block.

        `is_model` marks a whole model, which has no weight copies of its own.
        """
        self.module, self._context, self._is_inner, self._is_model = module, context, is_inner, is_model
        self.derived = DerivedWeights()
        self.replays: weakref.WeakKeyDictionary[Recording, Replay] = weakref.WeakKeyDictionary()
        self.keeps_state = self._has_guard = self._has_weights = False

    def bind(self, inputs: list[Tensor]) -> list[Any]:
        """Checks the guards and returns the weights, followed by the called layers. Raises `Fallback`."""
        context = self._context
        if self.keeps_state or (self._is_inner and type(self.module) in context.stateful):
            raise Fallback(_KEEPS_STATE)
        if not inputs:
            raise Fallback("its inputs are not plain tensors")
        if self._has_guard and not (self.guard.holds() and self.layers.are_current()):
            self._has_guard = self._has_weights = False
            del self.guard
        if (tensors := self.current_weights()) is None:
            self.forget()
            device = inputs[0].device
            layers = LayerModes(self.module, context, device)
            self._has_guard = self._has_guard and layers.structure is self.layers.structure
            self.layers, self.derived.pin_layers, self._has_weights, modules = (
                layers,
                layers.pinned,
                False,
                layers.read_modules,
            )
            # Hooks often keep tensors on the block, so a guard would hold them and be rebuilt on every call.
            hooked = (each for each in modules.values() if len(added_code(each)) > has_a_pure_forward(each))
            if not self._has_guard and (reason := context.policy.trust.check_hooks(hooked)):
                raise Fallback(reason)
            self.weights = Weights(modules, context.source, context.version, device, context.policy.weight_dicts)
            if not self._has_guard:
                self.guard = Guard(modules | layers.converted, context.policy, layers.called.values())
            self._has_guard = self._has_weights = True
            tensors = self.current_weights() or []
        if reason := self.guard.reason or check_call_conditions(inputs, tensors, self.weights):
            raise Fallback(reason)
        return [*tensors, *self.layers.called.values()]

    @property
    def structure(self) -> Hashable:
        """A key that is equal for blocks that can share a recording."""
        return self.guard.structure, self.weights.structure, self.layers.structure

    def holds(self) -> bool:
        """Returns whether the module's attributes and weight addresses are unchanged since `bind`."""
        return self._has_guard and self.guard.holds() and self.current_weights() is not None

    def current_weights(self) -> list[Tensor] | None:
        """Returns the weights, or None if they have moved. After a load, it also rewrites the derived weights."""
        if not self._has_weights or (tensors := self.weights.now(self._context.version)) is None:
            return None
        if self.derived.version != (load := self.load):
            self.derived.follow(load, zip(self.weights.names, tensors, strict=True))
            if not self._is_model:
                self._context.copies.add(self, self._context.version)
        return tensors

    @property
    def load(self) -> Hashable:
        """A token that changes whenever the weights are found to be reloaded. It is None if the host has no version."""
        version = self._context.version
        return (version, self.weights.loads) if version is not None and self._has_weights else None

    def rewrite_copies(self) -> None:
        if (tensors := self.current_weights()) is None:
            self.forget()
        else:
            self.derived.rewrite(zip(self.weights.names, tensors, strict=True))

    def forget(self) -> None:
        self._context.resets += bool(self.replays)
        self.replays.clear()
        self.derived.clear()

    def recorder(self, inputs: list[Tensor], sizes: Sequence[torch.Size] | None, *, may_restart: bool) -> Recorder:
        weights, untrusted = [*self.weights.in_use(), *self.layers.called.items()], self._context.policy.trust
        return Recorder(inputs, weights, is_pure, untrusted.owner_of_frame, sizes, may_restart=may_restart)

    def check_state(self, recorder: Recorder) -> None:
        """Falls back if the recorded call changed the block's state.

        The block stays marked as stateful, because a later call could write equal values unnoticed.
        """
        if not self.holds():
            self.keeps_state = True
            self._context.stateful.update([type(self.module)] * self._is_inner)
            recorder.fall_back(_KEEPS_STATE)

    def replay_of(self, recording: Recording) -> Replay:
        if recording not in self.replays:
            derived = self.derived
            # A check of the copies after each bit of untrusted code would cost more than they save.
            if (recording.has_breaks or self._is_inner) and not self._context.engine.lossy:
                derived = DerivedWeights()
                derived.pin_layers = self.layers.pinned
            replay = self.replays[recording] = Replay(recording, derived)
            if recording.has_breaks:
                replay.watches = self.guard.attributes.watches(
                    replay.program, [*self.weights.names, *self.layers.called]
                )
        return self.replays[recording]

    def attributed(self, reason: Reason) -> Reason:
        """Returns `reason`, or one that names the pack that has replaced the block or a part of it."""
        trust = self._context.policy.trust
        if not (reason.summary or isinstance(reason, Untrusted)):
            reason = trust.check_classes(type(self.module).__mro__) or trust.check_hooks([self.module]) or reason
        return self.layers.attributed(reason) if hasattr(self, "layers") else reason

    def reason_for(self, fault: Exception) -> Reason:
        """Converts an engine's exception to a `Reason`, and frees memory after an OOM. Re-raises a cancellation."""
        if isinstance(fault, self._context.policy.cancellations):
            raise fault
        if isinstance(fault, Fallback):
            return fault.reason
        if is_out_of_memory(fault):
            self.forget()
            self._context.engine.release_memory()
            return OUT_OF_MEMORY
        log.debug("The engine failed in a %s", type(self.module).__name__, exc_info=fault)
        return Reason(f"the engine failed with {type(fault).__name__}: {first_line(fault)}", summary=OUR_FAULT)
