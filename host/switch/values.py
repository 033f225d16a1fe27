"""Speeds up the models in whatever a loader hands on: a model, or a pipe that holds some."""

from types import ModuleType
from typing import Any

from ..models import controlnet, denoiser, upscaler, vae
from ..models.hooked import is_hooked
from ..settings import Settings
from . import watch

_BY_TYPE = {"MODEL": denoiser, "CONTROL_NET": controlnet, "VAE": vae, "UPSCALE_MODEL": upscaler}
_DEEPEST, _LONGEST = 4, 256
"""A pipe is a small thing. What is deeper or longer is data, such as a state dict."""


def sped_up(value: Any, socket: str | None, settings: Settings) -> Any:
    """Gives `value` itself if nothing in it changes. The type of its `socket` counts for an object of a pack's own."""
    if socket in _BY_TYPE and value is not None:
        return _model(value, _BY_TYPE[socket], settings)
    return _walk(value, settings, _DEEPEST, {})


def _walk(value: Any, settings: Settings, depth: int, done: dict[int, Any]) -> Any:
    if id(value) in done:
        return done[id(value)]
    done[id(value)] = value
    if type(value) in (dict, list, tuple) and depth and len(value) <= _LONGEST:
        before = list(value.values() if isinstance(value, dict) else value)
        after = [_walk(item, settings, depth - 1, done) for item in before]
        if any(new is not old for new, old in zip(after, before, strict=True)):
            done[id(value)] = dict(zip(value, after, strict=True)) if isinstance(value, dict) else type(value)(after)
    elif kind := _kind(value):
        done[id(value)] = _model(value, kind, settings)
    return done[id(value)]


def _kind(value: Any) -> ModuleType | None:
    from comfy.controlnet import ControlBase
    from comfy.model_patcher import ModelPatcher
    from comfy.sd import VAE

    if isinstance(value, ModelPatcher) and hasattr(value.model, "diffusion_model"):
        return denoiser
    if isinstance(value, VAE) and value.first_stage_model is not None:
        return vae
    if isinstance(value, ControlBase) and value.cond_hint_original is None:  # A copy would drop an applied one's chain.
        return controlnet
    return upscaler if type(value).__module__.startswith("spandrel.") and hasattr(value, "_model") else None


def _model(model: Any, kind: ModuleType, settings: Settings) -> Any:
    networks = (getattr(model, name, None) for name in ("first_stage_model", "control_model", "_model"))
    if denoiser.is_sped_up(model) or any(map(is_hooked, networks)):
        return model
    result = kind.accelerate(model, settings)
    if result is model and _kind(model) is denoiser:
        watch.declined.add(model.model)
    return result
