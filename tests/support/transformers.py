"""Workflows for the diffusion transformers. Their text encoders are huge, so the conditioning is seeded noise."""

import zlib

import torch

from onediff_comfy.runner.standins.transformers import TRANSFORMERS, conditioning

from .adapters import draw
from .workflows import custom_node, node, patch, picture

IN_FP32 = patch("ModelComputeDtype", dtype="fp32")
"""Forces fp32. On a GPU these models compute in bf16, whose rounding would hide a dropped change."""


def load_with_layers(file, layers):
    """Builds the model from `layers` in place of ComfyUI's classes of the same names, as GGUF's loader does."""
    import comfy.ops
    import comfy.sd
    import folder_paths

    options = {"custom_operations": type("Operations", (comfy.ops.manual_cast,), layers)}
    path = folder_paths.get_full_path("diffusion_models", file) or folder_paths.get_full_path("checkpoints", file)
    return comfy.sd.load_diffusion_model(path, model_options=options)


@custom_node
def prompt_for(family, words="a house", masked=0, reference=0, method="index"):
    """Returns conditioning with one token per letter. The last `masked` are masked; `reference` is a latent's size."""
    extras = {}
    if masked:
        extras["attention_mask"] = (torch.arange(len(words)) < len(words) - masked).long()[None]
    if reference:
        frames = [1] * (family == "qwen_image")
        extras["reference_latents"] = [
            30 * draw("reference", 1, 128 if family == "flux2" else 16, *frames, reference, reference)
        ]
        extras["reference_latents_method"] = method
    return conditioning(TRANSFORMERS[family]["tiny"], len(words), zlib.crc32(words.encode()), **extras)


def transformer(family, weight_dtype="default"):
    return node.UNETLoader(unet_name=f"tiny_{family}.safetensors", weight_dtype=weight_dtype)


def lora(family, strength=2.0):
    return patch("LoraLoaderModelOnly", lora_name=f"tiny_{family}_lora.safetensors", strength_model=strength)


def drawn_by(family, *chain, words="a house", size=(64, 64), model=None, positive=None, **rest):
    conds = {"positive": positive or prompt_for(family, words), "negative": prompt_for(family, "mistake")}
    return picture(*chain, model=model or transformer(family), size=size, **conds | {"steps": 2} | rest)
