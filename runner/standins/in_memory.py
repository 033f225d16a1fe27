"""Builds a denoiser with seeded weights in memory, and loads it with ComfyUI's loader, bypassing model detection."""

import copy
import zlib
from typing import Any

import comfy.model_detection
import comfy.sd
import comfy.supported_models
import torch

from ...graph.swap import swapped
from .weights import required_defaults, seeded_generator

StateDict = dict[str, torch.Tensor]


def model_config(family_name: str, unet_config: dict[str, Any]) -> Any:
    """Instantiates a class of `comfy.supported_models`. `unet_config` overrides both of the class's own configs."""
    family = getattr(comfy.supported_models, family_name)
    settings = family.unet_config | unet_config
    config = family(copy.deepcopy(required_defaults(settings) | settings))
    config.unet_config |= {key: value for key, value in unet_config.items() if key in family.unet_extra_config}
    return config


def generator_for(family_name: str, size: str, key: str) -> torch.Generator:
    """Returns the generator for one weight. Its seed does not depend on the model's other weights."""
    return seeded_generator(size, zlib.crc32(f"{family_name}.{key}".encode()))


def stored_like(weight: torch.Tensor, blank: torch.Tensor) -> torch.Tensor:
    """Moves `weight` to the CPU in `blank`'s dtype. It is rounded to bf16, to be equal in whichever dtype it loads."""
    return weight.bfloat16().cpu().to(blank.dtype)


def load_denoiser(config: Any, weights: StateDict, **options: Any) -> Any:
    """Returns the model patcher that the stock loader makes of `weights`. `options` go to that loader."""
    with (
        swapped(comfy.model_detection, "unet_prefix_from_state_dict", lambda weights: "model.diffusion_model."),
        swapped(comfy.model_detection, "detect_unet_config", lambda *args, **kwargs: config.unet_config),
        swapped(comfy.model_detection, "model_config_from_unet_config", lambda *args, **kwargs: config),
    ):
        return comfy.sd.load_diffusion_model_state_dict(weights, **options)
