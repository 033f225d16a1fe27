"""The benchmark's transformer: a Flux with seeded weights, built in memory. Import this after ComfyUI has started.

At full size it has Flux's real hidden size but only three blocks, so that it fits on any GPU.
"""

from typing import Any

import torch

from ..result import Prompt
from ..standins import in_memory, weights
from ..standins.transformers import TRANSFORMERS, conditioning

_DEPTHS = {"full": {"depth": 1, "depth_single_blocks": 2}, "tiny": {}}


def _load(size: str, **options: Any) -> Any:
    """Loads the model. ComfyUI calls this again, with loader `options`, to take it out of dynamic VRAM."""
    unet_config = TRANSFORMERS["flux"][size].config | _DEPTHS[size]
    state = {}
    for key, blank in weights.empty_network(in_memory.model_config("Flux", unet_config)).state_dict().items():
        weight = weights.draw(key, tuple(blank.shape), in_memory.generator_for("Flux", size, key))
        state[key] = in_memory.stored_like(weight, blank)
    patcher = in_memory.load_denoiser(in_memory.model_config("Flux", unet_config), state, **options)
    patcher.cached_patcher_init = (_load, (size,))
    return patcher


class SeededFlux:
    """A node that outputs the model, the positive and negative conditioning, and the latent."""

    RETURN_TYPES, FUNCTION = ("MODEL", "CONDITIONING", "CONDITIONING", "LATENT"), "make"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"size": ([*_DEPTHS],)}}

    def make(self, size: str) -> tuple[Any, ...]:
        tokens, side, extras = (512, 128, {"guidance": 4.0}) if size == "full" else (12, 8, {})
        conds = [conditioning(TRANSFORMERS["flux"][size], tokens, seed, **extras) for seed in (2, 3)]
        latent = torch.randn(1, 16, side, side, generator=torch.Generator().manual_seed(0))
        return _load(size), *conds, {"samples": latent}


def prompt(size: str, *, ours: bool) -> Prompt:
    """Returns a prompt that samples with `SeededFlux`. Its sampler is `base`."""
    steps, cfg = (8, 1.0) if size == "full" else (3, 3.0)
    sampler = {
        "model": ["ours" if ours else "loader", 0], "positive": ["loader", 1], "negative": ["loader", 2],
        "latent_image": ["loader", 3], "seed": 1, "steps": steps, "cfg": cfg, "sampler_name": "euler",
        "scheduler": "simple", "denoise": 1.0,
    }  # fmt: skip
    nodes: Prompt = {
        "loader": {"class_type": "SeededFlux", "inputs": {"size": size}},
        "base": {"class_type": "KSampler", "inputs": sampler},
        "end": {"class_type": "Discard", "inputs": {"value": ["base", 0]}},
    }
    if ours:
        nodes["ours"] = {"class_type": "ModelSpeedup", "inputs": {"model": ["loader", 0]}}
    return nodes
