"""A small imitation of dynamic VRAM on a CPU, where the real one cannot run. An evicted weight reads as NaN.

ComfyUI's plain loader still merges the LoRAs. This adds what the weight source depends on: the virtual buffer and its
signatures, the order of loading, the upload on first use, and small weights that move at every load.
"""

import sys
from types import SimpleNamespace

import torch

from onediff_comfy.host.patches.slots import trust

PAGE = 1 << 18


class VirtualBuffer:
    base_addr, max_size = 1 << 40, 1 << 30

    def __init__(self):
        self.offset = self.pins = self.limit = self.uploads = 0
        self.watermark = self.capacity = self.max_size
        self.serials, self.mapped, self.layers = {}, set(), []

    def pages(self, address, size):
        return range((address - self.base_addr) // PAGE, (address - self.base_addr + size - 1) // PAGE + 1)

    def fault(self, address, size):
        pages = self.pages(address, size)
        if address - self.base_addr + size > min(self.watermark, self.capacity):
            return None
        for page in set(pages) - self.mapped:
            self.serials[page] = self.serials.get(page, 0) + 1
        self.mapped.update(pages)
        self.pins += 1
        return [self.serials[page] for page in pages]

    def unpin(self):
        self.pins -= 1

    @torch.inference_mode()
    def free_memory(self, nbytes):
        """Evicts from the top, and maps nothing there again until the watermark is raised."""
        assert not self.pins
        gone = set(sorted(self.mapped, reverse=True)[: -(-int(nbytes) // PAGE)])
        self.mapped -= gone
        self.watermark = min(gone) * PAGE
        for layer in self.layers:
            if gone.intersection(self.pages(*layer._v[1:])) and hasattr(layer, "_v_weight"):
                layer._v_weight.fill_(torch.nan)

    def loaded_size(self):
        return len(self.mapped) * PAGE

    def set_watermark(self, nbytes):
        self.watermark = nbytes

    def set_watermark_limit(self, nbytes):
        self.limit = nbytes


def install(monkeypatch):
    import comfy.model_management as manager
    import comfy.ops
    from comfy.model_patcher import ModelPatcher

    load, cast, uncast = ModelPatcher.partially_load, comfy.ops.cast_bias_weight, comfy.ops.uncast_bias_weight
    load_models, memory = manager.load_models_gpu, {}

    def is_dynamic(patcher):
        return type(patcher.model).__name__ in ("SDXL", "ControlNet", "AutoencoderKL", "Flux")

    def partially_load(patcher, device, *args, **kwargs):
        model = patcher.model
        dirty = getattr(model, "current_weight_patches_uuid", None) != patcher.patches_uuid
        loaded = load(patcher, device, *args, **kwargs)
        if is_dynamic(patcher):
            buffer = vars(model).setdefault("dynamic_vbars", {}).setdefault(device, VirtualBuffer())
            model.dynamic_pins, buffer.watermark = {device: {"active": True}}, buffer.max_size
            for layer in (module for module in model.modules() if hasattr(module, "comfy_cast_weights")):
                place(layer, buffer, dirty)
        return loaded

    def load_models_gpu(models, *args, **kwargs):
        """The first model is loaded last. Before dynamic VRAM, ComfyUI loaded them in any order."""
        load_models(models, *args, **kwargs)
        manager.current_loaded_models.sort(key=lambda entry: entry.model is not models[0])

    def place(layer, buffer, dirty):
        layer.comfy_cast_weights, size = True, sum(weight.nbytes for weight in layer.parameters())
        if size <= 16 << 10:
            for weight in layer.parameters():
                weight.data = weight.data.clone()
        elif not hasattr(layer, "_v"):
            layer._v, layer._v_signature = (buffer, buffer.base_addr + buffer.offset, size), None
            memory[layer._v] = [None if w is None else torch.empty_like(w) for w in (layer.weight, layer.bias)]
            buffer.offset += size
            buffer.layers.append(layer)
        elif dirty:
            layer._v_signature = None

    def cast_bias_weight(layer, x=None, dtype=None, device=None, **kwargs):
        if not hasattr(layer, "_v") or (signature := model_vbar.vbar_fault(layer._v)) is None:
            return cast(layer, x, dtype, device, **kwargs)
        if not model_vbar.vbar_signature_compare(signature, layer._v_signature):
            pairs = zip(memory[layer._v], (layer.weight, layer.bias), strict=True)
            layer._v_weight, layer._v_bias = (None if to is None else to.copy_(w).detach() for to, w in pairs)
            layer._v_signature = signature
            layer._v[0].uploads += 1
        return layer._v_weight, layer._v_bias, layer._v[0]

    def uncast_bias_weight(layer, weight, bias, state):
        model_vbar.vbar_unpin(layer._v) if isinstance(state, VirtualBuffer) else uncast(layer, weight, bias, state)

    model_vbar = SimpleNamespace(
        vbar_fault=lambda span: span[0].fault(*span[1:]),
        vbar_unpin=lambda span: span[0].unpin(),
        vbar_signature_compare=lambda first, second: first is not None and first == second,
    )
    untrusted = trust().untrusted
    monkeypatch.setattr(trust(), "untrusted", lambda file: None if file == __file__ else untrusted(file))
    monkeypatch.setitem(sys.modules, "comfy_aimdo", SimpleNamespace(model_vbar=model_vbar))
    monkeypatch.setattr(ModelPatcher, "is_dynamic", is_dynamic, raising=False)
    monkeypatch.setattr(ModelPatcher, "partially_load", partially_load)
    monkeypatch.setattr(manager, "load_models_gpu", load_models_gpu)
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", cast_bias_weight)
    monkeypatch.setattr(comfy.ops, "uncast_bias_weight", uncast_bias_weight)
