"""Patches the stock loaders in this process to recognise stand-ins. Real files load as before."""

import functools
from contextlib import nullcontext
from typing import Any

import comfy.sd
import comfy.supported_models
from comfy.ldm.wan import vae as wan
from comfy.supported_models_base import BASE

from ...graph.swap import swapped
from .catalogue import FAMILIES, WAN_VAE_WIDTHS, Architecture
from .transformers import TRANSFORMERS, TransformerArchitecture

MARK = "stand_in"
"""The state dict key that distinguishes a stand-in from a real file with the same UNet."""

_DETECTED = (
    "model_channels",
    "transformer_depth",
    "context_dim",
    "adm_in_channels",
    "use_linear_in_transformer",
    "use_temporal_attention",
)


@functools.cache
def enable() -> None:
    for sizes in FAMILIES.values():
        for architecture in sizes.values():
            comfy.supported_models.models.insert(0, model_class(architecture))
    for family, architectures in TRANSFORMERS.items():
        for size, transformer in architectures.items():
            if hasattr(comfy.supported_models, transformer.family):
                comfy.supported_models.models.insert(0, transformer_class(transformer, mark_of(family, size)))

    stock = comfy.sd.VAE.__init__

    @functools.wraps(stock)
    def init(self: Any, sd: Any = None, *args: Any, **kwargs: Any) -> None:
        # The loader hard-codes the VAE's channel count unless it is given a config.
        if sd and sd.pop(MARK, None) is not None:
            kwargs["config"] = {"params": vae_config("tiny")}
        is_narrow_wan = sd and sd.pop(mark_of("wan_vae", "tiny"), None) is not None
        with swapped(wan, "WanVAE", _narrow(wan.WanVAE)) if is_narrow_wan else nullcontext():
            stock(self, sd, *args, **kwargs)

    comfy.sd.VAE.__init__ = init


def _narrow(wan_vae: Any) -> Any:
    return lambda **config: wan_vae(**config | {"dim": WAN_VAE_WIDTHS["tiny"]})


def vae_config(size: str) -> dict[str, Any]:
    width, multipliers, res_blocks = (32, [1, 1, 2, 2], 1) if size == "tiny" else (128, [1, 2, 4, 4], 2)
    shape = {"ch": width, "ch_mult": multipliers, "num_res_blocks": res_blocks, "attn_resolutions": []}
    edges = {"in_channels": 3, "out_ch": 3, "z_channels": 4, "double_z": True, "resolution": 256}
    return {"embed_dim": 4, "ddconfig": shape | edges}


def mark_of(family: str, size: str) -> str:
    return f"{MARK}.{size}_{family}"


def transformer_class(architecture: TransformerArchitecture, mark: str) -> Any:
    """Returns a model class that is detected by `mark` alone, because ComfyUI hard-codes most transformer sizes."""
    family = getattr(comfy.supported_models, architecture.family)
    members = {"unet_config": {}, "unet_extra_config": architecture.config, "required_keys": {mark: None}}
    return type(family.__name__, (family,), members)


def model_class(architecture: Architecture) -> Any:
    """Returns a subclass of the family's ComfyUI model class, with this UNet's sizes and shallow text encoders."""
    family = getattr(comfy.supported_models, architecture.family)
    heads = {"num_heads": -1, "num_head_channels": architecture.head_width} if architecture.head_width else {}
    shallow = {
        f"{name}_model_config": {
            "hidden_size": width,
            "intermediate_size": width,
            "num_attention_heads": 2,
            "num_hidden_layers": 3,
        }
        for name, width in architecture.text_widths
    }

    def clip_target(self: Any, state_dict: Any = None) -> Any:
        if target := family.clip_target(self, state_dict):
            encoder = target.clip
            target.clip = lambda model_options, **kwargs: encoder(model_options=model_options | shallow, **kwargs)
        return target

    members = {
        "unet_config": {key: architecture.unet_config()[key] for key in _DETECTED},
        "unet_extra_config": family.unet_extra_config | heads,
        # A narrow UNet is detected by its sizes alone, so it also loads from a UNet-only file.
        "required_keys": {} if heads else {MARK: None},
        "clip_target": clip_target,
        "process_clip_state_dict": BASE.process_clip_state_dict,
        "process_clip_state_dict_for_saving": BASE.process_clip_state_dict_for_saving,
    }
    return type(family.__name__, (family,), members)
