"""Weight sources for ComfyUI's dynamic VRAM, which read the weights where ComfyUI itself keeps them.

Under dynamic VRAM, a module's `weight` is the unpatched copy in RAM. Each layer over 16 KiB also has `_v`, a fixed
range of the model's virtual buffer, whose pages are mapped on demand and evicted without notice. ComfyUI uploads the
weight there, merges its LoRA, and stores the pages' serial numbers in `_v_signature`. So addresses are stable, and only
values go stale.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from ...deploy.weights.addresses import PLAIN_TENSORS
from ...deploy.weights.source import Slot, WeightSource
from ...graph.ephemerons import EphemeronTable, by_module
from ...graph.fallback import Fallback, Reason
from ..needs import require
from .layers import is_quantized
from .premerged import Premerged, requantises

LOADER_STATE = frozenset(
    """_v _v_block _v_signature _v_weight _v_bias _prefetch _pins _pin_state seed_key weight_lowvram_function
    bias_lowvram_function dynamic_vbars dynamic_pins dynamic_patchers comfy_patched_weights current_weight_patches_uuid
    model_loaded_weight_memory model_lowvram lowvram_patch_counter model_offload_buffer_memory
    weight_comfy_model_dtype bias_comfy_model_dtype largest_layer""".split()
)
STREAMS = Reason(
    "its weights do not fit in VRAM, so ComfyUI streams them",
    "free some VRAM, or use a smaller size",
    summary="The model does not fit in VRAM, so ComfyUI streams it. More free VRAM or a smaller size would be faster.",
)
MERGES = Reason(
    "the first call after a LoRA is merged into 8-bit weights runs as stock, which rounds them after it",
    summary="The first step after a change of LoRA ran at its usual speed.",
)

_MAX_COPIED_BYTES = 64 << 10
_NOT_RESIDENT = torch.empty(0, device="meta")
_SIGNATURE = itemgetter("_v_signature")

held_in_place: dict[Any, int] = {}
"""For each virtual buffer whose weights are acquired, the number of leading bytes that must not be evicted."""
_premerged: EphemeronTable[Premerged] = by_module()


def is_dynamic(patcher: Any) -> bool:
    return hasattr(patcher, "is_dynamic") and patcher.is_dynamic()


class DynamicLayers(WeightSource):
    """The weight source of a model that does not fit in VRAM. Its layers are called, and upload their own weights."""

    def __init__(self) -> None:
        self._copies: dict[Slot, Tensor] = {}
        self._checked_version: Hashable = None

    def acquire(self, root: nn.Module, x: Tensor, version: Hashable) -> AbstractContextManager[None]:
        """Returns the context of one call. Raises `Fallback` if a layer is about to round a newly merged LoRA.

        A called layer runs twice while its block is checked, and the second run would see the rounded weights.
        """
        premerged = _premerged.setdefault(root, Premerged())
        if version != self._checked_version:
            _require_dynamic_vram()
            self._checked_version = version
            premerged.start_run(root, version)
            self.saves_cpu_time, self.notes = bool(premerged.layers), premerged.notes
            if any(map(_is_about_to_round, root.modules())):
                raise Fallback(MERGES)
        return premerged.streaming()

    def in_use(self, slot: Slot, own: Tensor) -> Tensor:
        return _NOT_RESIDENT if slot[1] in ("weight", "bias") and "_v" in vars(slot[0]) else own

    def pin(self, layer: Any, stack: ExitStack) -> list[Any] | None:
        """Pins the pages as the layer itself does, so that ComfyUI evicts and streams as it would without us."""
        if "_v" not in vars(layer):
            return super().pin(layer, stack)
        from comfy_aimdo import model_vbar

        if layer._v_signature is None or (signature := model_vbar.vbar_fault(layer._v)) is None:
            return None
        stack.callback(model_vbar.vbar_unpin, layer._v)
        if not model_vbar.vbar_signature_compare(signature, layer._v_signature):
            return None
        uploaded = {"weight": layer._v_weight, "bias": layer._v_bias}
        return [*(layer._parameters | layer._buffers | uploaded).values()]

    def lasting(self, slots: Sequence[Slot], own: Sequence[Tensor]) -> list[Tensor | None]:
        """Returns for each weight a tensor at a stable address, or None if the parameter itself is to be read.

        Small weights, such as a norm's, move at every load, so they get buffers.
        """
        found: list[Tensor | None] = []
        for slot, tensor in zip(slots, own, strict=True):
            if (used := self.in_use(slot, tensor)) is not tensor:
                found.append(used)
            elif not (0 < tensor.nbytes <= _MAX_COPIED_BYTES and tensor.is_contiguous()):
                found.append(None)
            else:
                copy = self._copies.get(slot)
                if copy is None or (copy.shape, copy.dtype, copy.device) != (tensor.shape, tensor.dtype, tensor.device):
                    copy = self._copies[slot] = torch.empty_like(tensor)
                found.append(copy)
        return found


class DynamicWeights(DynamicLayers):
    """The weight source of a model that fits in VRAM. Plain weights are uploaded and pinned together for graphs."""

    def __init__(self) -> None:
        super().__init__()
        self._layers: list[Any] = []
        self._states: list[dict[str, Any]] = []
        self._span: Any = None
        """The range of the virtual buffer that holds all of `_layers`."""
        self._listed_version: Hashable = None
        self._signature: Any = None
        self._fell_back_for_merge = self._will_round = False

    @contextmanager
    def acquire(self, root: nn.Module, x: Tensor, version: Hashable) -> Iterator[None]:
        """Uploads and pins the weights for a call. Raises `Fallback` if they do not fit or stock must merge LoRAs."""
        from comfy_aimdo import model_vbar

        if version is None or version != self._listed_version:
            self._list_layers(root)
            self._listed_version = version
            if self._will_round:
                raise Fallback(MERGES)
        if not self._layers:  # All layers are quantised, or a pack has replaced the network with its own.
            yield
            return
        buffer, start, size = span = self._span
        signature = model_vbar.vbar_fault(span)
        if signature is None:
            raise Fallback(STREAMS)
        try:
            # Without this limit, a shortage would mark the pinned pages for eviction, and unpinning would free them.
            held_in_place[buffer] = start + size - buffer.base_addr
            buffer.set_watermark_limit(held_in_place[buffer])
            self._upload(x, moved=not model_vbar.vbar_signature_compare(signature, self._signature))
            self._signature = signature
            yield
        finally:
            held_in_place.pop(buffer, None)
            model_vbar.vbar_unpin(span)
            buffer.set_watermark_limit(0)

    def allow_more_pages(self) -> None:
        """Raises the watermark. After an eviction, ComfyUI would map no more pages until it next loads the model."""
        self._span[0].set_watermark(self._span[0].max_size)

    def in_use(self, slot: Slot, own: Tensor) -> Tensor:
        module, name = slot
        is_uploaded = name in ("weight", "bias") and _is_read(module)
        return getattr(module, f"_v_{name}") if is_uploaded else super().in_use(slot, own)

    def _list_layers(self, root: nn.Module) -> None:
        _require_dynamic_vram()
        paged = [module for module in root.modules() if "_v" in vars(module)]
        self._layers = list(filter(_is_read, paged))
        self._states, self.saves_cpu_time = list(map(vars, self._layers)), len(self._layers) == len(paged)
        self._will_round = any(_is_about_to_round(layer) for layer in paged if not _is_read(layer))
        if not self._layers:
            return
        ranges = [layer._v for layer in self._layers]
        start, end = min(address for _, address, _ in ranges), max(address + size for _, address, size in ranges)
        if (span := (ranges[0][0], start, end - start)) != self._span:
            self._span, self._signature = span, None

    def _upload(self, x: Tensor, *, moved: bool) -> None:
        """Uploads stale layers. A new LoRA clears their signatures; an eviction changes the pages' serial numbers."""
        import comfy.ops

        if not moved and all(map(_SIGNATURE, self._states)):
            self._fell_back_for_merge = False
            return
        stale = self._layers if moved else [layer for layer in self._layers if layer._v_signature is None]
        # A layer that stock never calls stays stale, so never fall back for a merge twice in a row.
        self._fell_back_for_merge = not self._fell_back_for_merge and any(map(_is_about_to_round, stale))
        if self._fell_back_for_merge:
            raise Fallback(MERGES)
        for layer in stale:
            comfy.ops.uncast_bias_weight(layer, *comfy.ops.cast_bias_weight(layer, x, offloadable=True))
            if layer._v_signature is None or layer._v_weight is None:
                raise Fallback(STREAMS)


def _require_dynamic_vram() -> None:
    import comfy_aimdo

    require(comfy_aimdo.model_vbar, "vbar_fault vbar_unpin vbar_signature_compare")
    require("comfy.ops", "cast_bias_weight uncast_bias_weight")


def _is_about_to_round(layer: Any) -> bool:
    """Returns whether the layer's next call uses a newly merged LoRA, and only afterwards rounds it for storage."""
    from comfy_aimdo import model_vbar

    if vars(layer).get("weight_lowvram_function") is None or "_v" not in vars(layer) or requantises(layer):
        return False
    stored = getattr(layer, "weight_comfy_model_dtype", None) or layer.weight.dtype
    if type(layer.weight) in PLAIN_TENSORS and stored.itemsize > 1:
        return False
    if (signature := model_vbar.vbar_fault(layer._v)) is None:
        return False
    model_vbar.vbar_unpin(layer._v)
    return not model_vbar.vbar_signature_compare(signature, layer._v_signature)


def _is_read(layer: Any) -> bool:
    """Returns whether graphs may read the layer's uploaded weights: they are plain and have no weight function."""
    is_plain = "_v" in vars(layer) and type(layer._parameters.get("weight")) in PLAIN_TENSORS
    return is_plain and not (layer.weight_function or layer.bias_function or is_quantized(layer))
