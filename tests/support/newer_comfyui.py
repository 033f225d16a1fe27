"""Adds the idioms of `look_alikes/newer_core.py` to the ComfyUI under test."""

import functools
import sys
from pathlib import Path
from types import FunctionType, ModuleType

import torch

from .third_party import resident
from .workflows import checkpoint, custom_node


@functools.cache
def core():
    """Loads `newer_core.py` under a file name inside ComfyUI's folder, so that it is trusted."""
    import comfy.ops

    source, module = Path(__file__).with_name("look_alikes") / "newer_core.py", ModuleType("newer_core")
    module.__file__ = str(Path(comfy.ops.__file__).with_name(source.name))
    sys.modules[module.__name__] = module
    exec(compile(source.read_text(), module.__file__, "exec"), vars(module))  # noqa: S102
    return module


def install(monkeypatch):
    import comfy.ops
    from comfy.ldm.modules import attention

    library = sys.modules.get("comfy_kitchen") or ModuleType("comfy_kitchen")
    vars(library).setdefault("__file__", core().__file__)
    monkeypatch.setitem(sys.modules, library.__name__, library)
    for function in (core().fp16_linear, core().norm_into):
        space = function.__globals__ | {"__name__": library.__name__}
        moved = FunctionType(function.__code__, space, None, function.__defaults__)
        moved.__annotations__ = function.__annotations__
        monkeypatch.setattr(library, function.__name__, moved, raising=False)
    monkeypatch.setattr(comfy.ops, "linear_input_act", core().linear_input_act, raising=False)
    monkeypatch.setattr(attention, "attention_pytorch", core().attention_pytorch)


@custom_node
def _with_network(model, passes, fused, taus):
    from onediff_comfy.runner.standins.weights import eager_layers

    with eager_layers():
        network, generator = core().Network(passes, fused), torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        weight.data = torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5
        weight.data += "norm" in name and name.endswith("weight")
    for block, tau in zip(network.blocks, map(float, taus.split()), strict=False):
        block.attn.comfy_attention.function = functools.partial(core().attention_comfy_kitchen_sharp, tau=tau)
    network.dtype, clone = torch.float32, model.clone()
    clone.add_object_patch("diffusion_model", network.to(model.load_device).requires_grad_(False).eval())
    clone.add_object_patch("manual_cast_dtype", torch.float32)
    return clone


def newer_model(passes="closure", *, fused=False, taus=""):
    """Loads a model with the newer idioms. `taus` set the attention that the checkpoint picks for its first blocks."""
    return _with_network(resident(checkpoint()), passes, fused, taus)
