"""Declares the engine's VRAM to ComfyUI's memory manager, and keeps it within what stock leaves over."""

import functools
from typing import Any

import torch
from torch import nn

from ..deploy.backends import ENGINES
from ..engines.base import Engine

_EVERYTHING = 1e29
"""ComfyUI asks for more bytes than this when it unloads for another reason than a shortage."""


class OnediffGraphs(nn.Module):
    """ComfyUI prints this name when it unloads our memory."""

    pressed = False
    """Whether ComfyUI has needed our memory for something else."""


def declare(engine: Engine, device: torch.device) -> OnediffGraphs:
    """Lists the engine among the loaded models.

    It is a separate entry, because ComfyUI never evicts what it is loading and would offload weights instead.
    """
    import comfy.model_management as manager

    entry, companion = _entry(engine.name, device)
    if not any(loaded.model is companion for loaded in manager.current_loaded_models):
        entry.model_load()
        entry.currently_used = False
        manager.current_loaded_models.append(entry)
    return companion.model


@functools.cache
def _entry(name: str, device: torch.device) -> tuple[Any, Any]:
    """An entry of that list, and the patcher without weights to which it refers weakly."""
    import comfy.model_management as manager
    from comfy.model_patcher import ModelPatcher

    class Companion(ModelPatcher):
        def loaded_size(self) -> int:
            return ENGINES[name].held_memory()

        def model_size(self) -> int:
            # ComfyUI evicts partly loaded models first, and graphs are cheaper to make again than weights to reload.
            return self.loaded_size() + 1

        def partially_load(self, *args: Any, **kwargs: Any) -> int:
            return 0

        def partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
            held = self.loaded_size()
            ENGINES[name].limit_memory(held - memory_to_free)
            return held - self.loaded_size()

        def detach(self, unpatch_all: bool = True) -> Any:
            if unpatch_all:
                ENGINES[name].limit_memory(0)
            return self.model

    class Entry(manager.LoadedModel):
        def model_unload(self, memory_to_free: float | None = None, *args: Any, **kwargs: Any) -> bool:
            self.model.model.pressed = manager.DISABLE_SMART_MEMORY or (memory_to_free or 0) < _EVERYTHING
            return super().model_unload(memory_to_free, *args, **kwargs)

    companion = Companion(OnediffGraphs(), device, device)
    return Entry(companion), companion


def allow(engine: Engine, device: torch.device, activations: float) -> float:
    """Gives the bytes that the engine may now have: what is free beyond the `activations` and ComfyUI's reserve."""
    import comfy.model_management as manager

    declare(engine, device)
    spare = manager.get_free_memory(device) - manager.minimum_inference_memory() - activations
    room = max(1, engine.held_memory() + spare)
    engine.limit_memory(room)
    return room


def sampling_activations(latent: torch.Tensor) -> int:
    """Covers what ComfyUI wants free before it batches cond with uncond, so that we never change that choice."""
    return latent.numel() // latent.shape[1] * latent.element_size() * (12 << 10)
