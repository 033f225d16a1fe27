"""Merges a LoRA into a streamed int8 or fp8 layer once, where ComfyUI would do it on every call.

On each call of such a layer, ComfyUI uploads it, dequantises it, adds its LoRAs and requantises it with seeded
rounding. We keep the result of the first call in RAM, and have ComfyUI stream those bytes instead, without the LoRAs.

The result is stored in one of ComfyUI's own pinned buffers. ComfyUI therefore counts it, frees it under memory pressure
and with the model, and may reassign it to another layer at any time, so it is looked up again at each upload.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...deploy.weights.layer_modes import plain_parts
from ...graph.fallback import Note
from ...graph.swap import swapped
from ..patches.slots import trust
from .loader import patching_code

NO_RAM = Note(
    "a LoRA is merged into streamed weights on every call because there is too little free RAM to keep the result",
    "RAM is short, so LoRAs are applied again at every step. Close other programs.",
    costs_speed=True,
)

_FUNCTION, _SUBSET = "weight_lowvram_function", "weights"
_MIN_FREE_RAM = 4 << 30

_active: list[tuple["Premerged", Any, Any]] = []
"""For each model call in progress: its `Premerged`, and the two ComfyUI functions that `streaming` replaces."""


class _Buffer:
    """The owner of one pinned buffer, in the form that `comfy.pinned_memory` expects of a layer."""

    def __init__(self, layer: nn.Module) -> None:
        self._pin_state = layer._pin_state
        self.contents: Hashable = None
        self.pin: Callable[[], Tensor | None] = lambda: None


class Premerged:
    """The merged weights of one model."""

    def __init__(self) -> None:
        self.notes: set[str] = set()
        self._buffers: weakref.WeakKeyDictionary[nn.Module, _Buffer] = weakref.WeakKeyDictionary()
        self._skipped: dict[nn.Module, Any] = {}
        """The layers whose LoRAs are switched off for this call, each with its merging function."""
        self.layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._patches: Hashable = None
        self._is_verified = False

    def start_run(self, root: nn.Module, version: Any) -> None:
        """Selects the layers to premerge. Those with another pack's merging code are left out, as it may keep state."""
        self._patches = version and version[1]  # ComfyUI's id for the applied set of patches.
        layers = [layer for layer in root.modules() if vars(layer).get(_FUNCTION) and requantises(layer)]
        layers = [layer for layer in layers if not any(map(trust().owner, patching_code(layer)))]
        self.layers = weakref.WeakSet(layers if self._patches and is_supported() else ())
        self.notes.clear()

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Makes ComfyUI stream the premerged weights for the duration of one model call."""
        import comfy.ops

        with ExitStack() as stack:
            if is_supported():  # Also without a LoRA, so that recordings see the same functions in every run.
                pins = sys.modules["comfy.pinned_memory"]
                _active.append((self, pins.get_pin, comfy.ops.resolve_cast_module_with_vbar))
                stack.callback(_active.pop)
                stack.callback(self._restore_functions)
                if len(_active) == 1:
                    stack.enter_context(swapped(pins, "get_pin", _get_pin))
                    stack.enter_context(swapped(comfy.ops, "resolve_cast_module_with_vbar", _resolve))
            yield

    def _restore_functions(self) -> None:
        while self._skipped:
            layer, function = self._skipped.popitem()
            vars(layer)[_FUNCTION] = function

    def _contents(self, layer: Any) -> Hashable:
        return self._patches, id(layer.weight), id(layer.bias)

    def pin_for(self, layer: Any, get_pin: Any) -> Tensor | None:
        """Returns the layer's merged bytes and switches its LoRAs off, or returns None if the bytes are stale or gone.

        ComfyUI requests the buffer just before it reads the layer's LoRAs.
        """
        if layer in self._skipped:
            vars(layer)[_FUNCTION] = self._skipped.pop(layer)
        buffer = self._buffers.get(layer)
        if not buffer or buffer.contents != self._contents(layer) or not requantises(layer):
            return None
        if (pin := get_pin(buffer, _SUBSET)) is None or pin is not buffer.pin():
            return None
        self._skipped[layer], vars(layer)[_FUNCTION] = vars(layer)[_FUNCTION], None
        return pin

    def after_upload(self, layer: Any, weight: Tensor, is_streamed: bool) -> None:
        if layer not in self._skipped:
            if is_streamed and NO_RAM not in self.notes and _layout(weight) == _layout(layer.weight):
                self._keep(layer, weight)
        elif not self._is_verified:
            self._verify(layer, weight)

    def _keep(self, layer: Any, weight: Tensor) -> None:
        import psutil
        from comfy import memory_management, pinned_memory

        buffer = self._buffers.setdefault(layer, _Buffer(layer))
        nbytes = memory_management.vram_aligned_size([layer.weight, layer.bias])
        if psutil.virtual_memory().available - nbytes > max(_MIN_FREE_RAM, memory_management.RAM_CACHE_HEADROOM):
            pinned_memory.pin_memory(buffer, subset=_SUBSET, size=nbytes)
        if (pin := pinned_memory.get_pin(buffer, subset=_SUBSET)) is None or pin.nbytes != nbytes:
            self.notes.add(NO_RAM)
            return
        for view, part in zip(_views(layer, pin), _parts(weight, layer.bias), strict=True):
            view.copy_(part)
        buffer.contents, buffer.pin = self._contents(layer), weakref.ref(pin)

    def _verify(self, layer: Any, weight: Tensor) -> None:
        """Checks an uploaded weight against the stored bytes, and overwrites it if they differ.

        A ComfyUI version that read the LoRAs before it requested the buffer would have added them twice.
        """
        views = _views(layer, self._buffers[layer].pin())
        pairs = [(view.to(part.device), part) for view, part in zip(views, plain_parts(weight), strict=False)]
        self._is_verified = all(torch.equal(*(each.flatten().view(torch.uint8) for each in pair)) for pair in pairs)
        for kept, part in () if self._is_verified else pairs:
            part.copy_(kept)


def is_supported() -> bool:
    import comfy.ops

    pins = sys.modules.get("comfy.pinned_memory")
    return hasattr(comfy.ops, "resolve_cast_module_with_vbar") and hasattr(pins, "get_pin")


def requantises(layer: Any) -> bool:
    """Returns whether the layer's GEMM takes 8-bit weights, so that ComfyUI rounds a merged LoRA before using it."""
    if getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None):
        return False
    is_cast = getattr(layer, "_full_precision_mm", True) or getattr(layer, "comfy_force_cast_weights", False)
    return getattr(layer, "layout_type", None) is not None and hasattr(layer, "in_features") and not is_cast


def _get_pin(owner: Any, subset: str = _SUBSET) -> Any:
    get_pin = _active[0][1]
    merged = next((each for each, *_ in _active if owner in each.layers), None) if subset == _SUBSET else None
    pin = None if merged is None else merged.pin_for(owner, get_pin)
    return get_pin(owner, subset) if pin is None else pin


def _resolve(layer: Any, *args: Any, **kwargs: Any) -> Any:
    prefetch = dict(layer._prefetch)
    result = _active[0][2](layer, *args, **kwargs)
    for merged, *_ in _active if result and not prefetch["resident"] else ():
        if layer in merged.layers:
            merged.after_upload(layer, result[0], is_streamed=prefetch["signature"] is None)
    return result


def _parts(*tensors: Tensor | None) -> list[Tensor]:
    return [part for tensor in tensors if tensor is not None for part in plain_parts(tensor)]


def _views(layer: Any, pin: Any) -> list[Tensor]:
    """Returns views of a pinned buffer where ComfyUI expects each part of the weight and the bias."""
    from comfy.memory_management import interpret_gathered_like

    return _parts(*interpret_gathered_like([layer.weight, layer.bias], pin))


def _layout(weight: Any) -> Any:
    """Returns a quantised weight's metadata, dtypes and shapes."""
    described = weight.__tensor_flatten__()[1] if hasattr(weight, "__tensor_flatten__") else None
    return described, [(part.dtype, part.shape) for part in plain_parts(weight)]
