"""Declares the engine's VRAM to ComfyUI's memory manager, and keeps it within what stock leaves over."""

import functools
from typing import Any

import torch
from torch import nn

from ..deploy.backends import ENGINES
from ..engines.base import Engine

KEY = "onediff_comfy"


class OnediffGraphs(nn.Module):
    """ComfyUI prints this name when it loads or unloads our memory."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine


def companion(engine: Engine, device: torch.device) -> Any:
    """A patcher without weights that stands for the engine's memory. Load it with the model."""
    return _companion(ENGINES[engine.name], device)  # A quantising engine shares the exact one's memory.


@functools.cache
def _companion(engine: Engine, device: torch.device) -> Any:
    from comfy.model_patcher import ModelPatcher

    class Companion(ModelPatcher):
        def loaded_size(self) -> int:
            return self.model.engine.held_memory()

        def model_size(self) -> int:
            # ComfyUI evicts partly loaded models first, and graphs are cheaper to make again than weights to reload.
            return self.loaded_size() + 1

        def partially_load(self, *args: Any, **kwargs: Any) -> int:
            return 0

        def partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
            held = self.loaded_size()
            self.model.engine.limit_memory(held - memory_to_free)
            return held - self.loaded_size()

        def detach(self, unpatch_all: bool = True) -> Any:
            if unpatch_all:
                self.model.engine.limit_memory(0)
            return self.model

    return Companion(OnediffGraphs(engine), device, device)


class _Attached:
    """ComfyUI loads the `models()` of any patch along with its patcher."""

    def __init__(self, engine: Engine, device: torch.device) -> None:
        self.models = lambda: [companion(engine, device)]


def declare_beside(patcher: Any, engine: Engine) -> None:
    """For a ControlNet's or a VAE's patcher, whose additional models ComfyUI does not collect."""
    patcher.model_options["transformer_options"].setdefault("patches", {})[KEY] = [
        _Attached(engine, patcher.load_device)
    ]


def allow(engine: Engine, device: torch.device, activations: float) -> None:
    """Lets the engine have whatever is free beyond the run's `activations` and ComfyUI's own reserve."""
    import comfy.model_management as manager

    spare = manager.get_free_memory(device) - manager.minimum_inference_memory() - activations
    engine.limit_memory(max(1, engine.held_memory() + spare))


def sampling_activations(latent: torch.Tensor) -> int:
    """Covers what ComfyUI wants free before it batches cond with uncond, so that we never change that choice."""
    return latent.numel() // latent.shape[1] * latent.element_size() * (12 << 10)
