"""Takes a model out of dynamic VRAM, where a weight has no address that lasts from one call to the next.

The result is a second module under a plain ModelPatcher. The first one stays as it is for branches without our nodes.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ...deploy.proxy import shallow
from ...graph.fallback import Fallback
from .tampering import Blueprint

_resident: weakref.WeakKeyDictionary[nn.Module, tuple[Any, Blueprint]] = weakref.WeakKeyDictionary()
"""For each dynamic module, a bare patcher of its second one, and what that looked like when it was made."""

_LOADER_STATE = ("_v", "_pin", "_prefetch", "dynamic_", "model_loaded_", "model_lowvram", "current_weight_patches")
_CAST_STATE = ("comfy_cast_weights", "seed_key", "device")


def is_dynamic(patcher: Any) -> bool:
    return hasattr(patcher, "is_dynamic") and patcher.is_dynamic()


def reloaded(patcher: Any, room: int) -> Any:
    """A clone of a UNet's patcher. A dynamic model is read again from its file, once, as ComfyUI provides."""

    def reload() -> nn.Module:
        if patcher.model_dtype().itemsize == 1:
            raise Fallback("fp8 weights give another picture under dynamic VRAM (use --disable-dynamic-vram)")
        if patcher.cached_patcher_init is None:
            raise Fallback("its loader cannot load it without dynamic VRAM (start ComfyUI with --disable-dynamic-vram)")
        return patcher.clone(disable_dynamic=True).model

    return _clone(patcher, reload, room) if is_dynamic(patcher) else patcher.clone()


def copied(patcher: Any, room: int) -> Any:
    """A patcher for a ControlNet or a VAE: its own, unless that is dynamic."""
    return _clone(patcher, lambda: _copy(patcher.model, patcher.backup, ""), room) if is_dynamic(patcher) else patcher


def caveats(patcher: Any, conds: dict[str, list[dict[str, Any]]]) -> list[str]:
    """How this run differs from a dynamic one, where a Control-LoRA is built from weights that lack their LoRAs."""
    from comfy.controlnet import ControlLora

    controls = [cond.get("control") for group in conds.values() for cond in group or ()]
    while patcher.patches and controls:
        if isinstance(control := controls.pop(), ControlLora):
            return ["a Control-LoRA with a LoRA gives the picture of --disable-dynamic-vram, not that of stock"]
        if control is not None:
            controls.append(control.previous_controlnet)
    return []


def _clone(patcher: Any, make: Callable[[], nn.Module], room: int) -> Any:
    """`room` is how many times the second module must fit in VRAM. Evicting it costs far more than a dynamic one."""
    import comfy.model_management as manager
    from comfy.model_patcher import ModelPatcher

    if patcher.injections or any("." in key or key in ("diffusion_model", "forward") for key in patcher.object_patches):
        raise Fallback("an earlier node is tied to the dynamically loaded model (put this node before it)")
    if room * _size(patcher.model) + manager.minimum_inference_memory() > manager.get_total_memory(patcher.load_device):
        raise Fallback("the card is too small to keep it loaded, so ComfyUI's dynamic VRAM serves it better")
    if patcher.model not in _resident:
        made = make()
        _resident[patcher.model] = ModelPatcher(made, patcher.load_device, patcher.offload_device), Blueprint(made)
    bare, as_made = _resident[patcher.model]
    if not as_made.fits(patcher.model, patcher.backup):
        _undo_object_patches(patcher)
        if not as_made.fits(patcher.model, patcher.backup):
            raise Fallback("an earlier node changed the dynamically loaded model (put this node before it)")
    clone = patcher.clone(disable_dynamic=True, model_override=bare.get_clone_model_override())
    # ComfyUI unloads a dropped patcher's module through its parent, and the dynamic one would leave ours in VRAM.
    clone.parent = bare
    return clone


def _size(model: nn.Module) -> int:
    """In the dtypes that the model runs in. A dynamic weight keeps that of its file."""
    return sum(
        weight.numel() * (vars(module).get(f"{name}_comfy_model_dtype") or weight.dtype).itemsize
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
    )


def _undo_object_patches(patcher: Any) -> None:
    """Those of the clone that ran last stay on the module until it is unloaded."""
    import comfy.model_management as manager

    # ComfyUI 0.33 does this second, and so leaves a patched schedule's sigmas in the model's own schedule.
    if hasattr(patcher, "restore_loaded_backups"):
        patcher.restore_loaded_backups()
    manager.unload_model_and_clones(patcher)


def _copy(module: Any, backup: dict[str, Any], prefix: str) -> nn.Module:
    copy = shallow(module)
    state = vars(copy)
    for name, value in vars(module).items():
        if name.startswith(_LOADER_STATE) or name.endswith("_function") or name in _CAST_STATE:
            del state[name]
        elif isinstance(value, (dict, list, set)):
            state[name] = value.copy()
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            unpatched = backup[prefix + name].weight if prefix + name in backup else tensor
            own = unpatched.detach().to("cpu", state.get(f"{name}_comfy_model_dtype"), copy=True)
            setattr(copy, name, nn.Parameter(own, requires_grad=False) if name in module._parameters else own)
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else _copy(child, backup, f"{prefix}{name}.")
    return copy
