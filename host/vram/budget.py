"""The engine's VRAM budget, its thresholds, and the engine's entry in ComfyUI's memory manager."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from ...deploy.backends import ENGINES
from ...engines.base import Engine
from ..weights.dynamic import held_in_place, is_dynamic
from .headroom import unavailable

_GRAPH_RESERVE = 768 << 20
"""The part of the budget that weight copies may not use, because CUDA graphs gain more from it."""
_MIN_GRAPH_BUDGET = 256 << 20
_REBUILD_THRESHOLD = 512 << 20
"""An engine that was denied memory is reset once a model's budget has grown by this much."""
_ACTIVATIONS_PER_PIXEL = 12 << 10
"""Estimated activation elements per latent pixel. This covers what ComfyUI needs free to batch cond with uncond."""
_UNLOAD_ALL = 1e29
"""ComfyUI requests more bytes than this when it unloads models for a reason other than memory pressure."""

_smallest_budget: dict[tuple[str, str], float] = {}


class Allowance(NamedTuple):
    """The engine's VRAM budget for one model in one run."""

    nbytes: float
    """The most bytes that the engine may hold."""
    copies: float
    """The part of `nbytes` that weight copies may use."""
    graphs: bool
    """True if the budget is large enough for CUDA graphs to pay off."""
    streams: bool
    """True if the model's weights do not fit beside its activations, so that they must be streamed, not pinned."""


NOTHING = Allowance(0, 0, graphs=False, streams=True)


class _DynamicModel(NamedTuple):
    module: nn.Module
    buffer: Any
    in_this_run: bool
    """True if the executing node has loaded this model."""


class OnediffGraphs(nn.Module):
    """An empty module, whose class name ComfyUI logs when it unloads the engine's memory."""


def declare(engine: Engine, device: torch.device) -> None:
    """Adds the engine to ComfyUI's list of loaded models.

    The engine needs its own entry, because ComfyUI never evicts the model that it is loading and would offload weights
    instead.
    """
    import comfy.model_management as manager

    entry, patcher = _entry(engine.name, device)
    if not any(loaded.model is patcher for loaded in manager.current_loaded_models):
        entry.model_load()
        entry.currently_used = False
        manager.current_loaded_models.append(entry)


@functools.cache
def _entry(name: str, device: torch.device) -> tuple[Any, Any]:
    """Returns the engine's `LoadedModel` and its weightless patcher, which the `LoadedModel` holds only weakly."""
    import comfy.model_management as manager
    from comfy.model_patcher import ModelPatcher

    class EnginePatcher(ModelPatcher):
        def loaded_size(self) -> int:
            return ENGINES[name].held_memory()

        def model_size(self) -> int:
            # ComfyUI evicts partly loaded models first, and graphs are cheaper to rebuild than weights to reload.
            return self.loaded_size() + 1

        def partially_load(self, *args: Any, **kwargs: Any) -> int:
            return 0

        def partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
            held = self.loaded_size()
            ENGINES[name].limit_memory(max(0, held - memory_to_free))
            return held - self.loaded_size()

        def detach(self, unpatch_all: bool = True) -> Any:
            if unpatch_all:
                ENGINES[name].release_memory()
            return self.model

    class LoadedEngine(manager.LoadedModel):
        def model_unload(self, memory_to_free: float | None = None, *args: Any, **kwargs: Any) -> bool:
            if memory_to_free is not None and memory_to_free < _UNLOAD_ALL:
                # ComfyUI's request ignores the pages that dynamic VRAM evicts on demand.
                memory_to_free -= sum(each.buffer.loaded_size() for each in _dynamic_models(device))
                if memory_to_free <= 0:
                    return False
            return super().model_unload(memory_to_free, *args, **kwargs)

    patcher = EnginePatcher(OnediffGraphs(), device, device)
    return LoadedEngine(patcher), patcher


def allow(engine: Engine, model: str, root: nn.Module, device: torch.device, activations: float) -> Allowance:
    """Computes the engine's budget at the start of a run, and applies it.

    The budget is the free and evictable memory, minus the run's weights, its `activations` and the reserves. Dynamic
    VRAM serves models in priority order, the denoiser first, so pinning the models that fit takes nothing from those
    that stream. If any model streams, the budget is zero, because whatever the engine held would add to its uploads.
    """
    import comfy.model_management as manager

    declare(engine, device)
    models = _dynamic_models(device)
    available = engine.held_memory() + manager.get_free_memory(device) - manager.extra_reserved_memory() - activations
    available += sum(each.buffer.loaded_size() for each in models) - unavailable(device)
    fits = False
    for module, buffer, in_this_run in models:
        available -= buffer.offset if in_this_run else 0
        fits |= available >= 0 and root in (module, *module.children())
    nbytes = max(0, available)
    allowance = Allowance(
        nbytes, max(0, available - _GRAPH_RESERVE), available >= _MIN_GRAPH_BUDGET, available < 0 and not fits
    )
    key = engine.name, model
    if engine.was_denied_memory and nbytes > _smallest_budget.get(key, nbytes) + _REBUILD_THRESHOLD:
        engine.release_memory()
    _smallest_budget[key] = min(nbytes, _smallest_budget.get(key, nbytes)) if engine.was_denied_memory else nbytes
    engine.limit_memory(allowance.nbytes, allowance.copies)
    return allowance


def release_under_pressure(engine: Engine) -> bool:
    """Releases the engine's memory for the rest of the run.

    Returns False and releases nothing if the engine holds too little to help.
    """
    if engine.held_memory() < _MIN_GRAPH_BUDGET:
        return False
    engine.release_memory()
    return True


def sampling_activations(latent: torch.Tensor, dynamic: bool) -> int:
    """Estimates the bytes of activations for sampling `latent`.

    Under dynamic VRAM our memory cannot affect how ComfyUI batches, so this returns the real need, which is about half
    of the estimate.
    """
    return latent.numel() // latent.shape[1] * latent.element_size() * _ACTIVATIONS_PER_PIXEL // (2 if dynamic else 1)


@contextmanager
def capturing(device: torch.device, nbytes: int) -> Iterator[None]:
    """Blocks eviction during a CUDA graph capture, after freeing `nbytes` from models that this run does not use.

    Dynamic VRAM synchronises the device before it evicts, which would abort the capture.
    """
    models = _dynamic_models(device)
    for _, buffer, in_this_run in reversed(models):
        if nbytes and not in_this_run:
            free = torch.cuda.mem_get_info(device)[0] - unavailable(device)
            if (missing := nbytes + _MIN_GRAPH_BUDGET - free) > 0:
                buffer.free_memory(int(missing))
        buffer.set_watermark_limit(buffer.max_size)
    try:
        yield
    finally:
        for _, buffer, _ in models:
            buffer.set_watermark_limit(held_in_place.get(buffer, 0))


def _dynamic_models(device: torch.device) -> list[_DynamicModel]:
    """Returns the models under dynamic VRAM, most recently loaded first. That one is the last to be evicted."""
    import comfy.model_management as manager

    modules = dict.fromkeys(entry.model.model for entry in manager.current_loaded_models if is_dynamic(entry.model))
    return [
        _DynamicModel(module, module.dynamic_vbars[device], module.dynamic_pins[device]["active"])
        for module in modules
        if device in module.dynamic_vbars
    ]
