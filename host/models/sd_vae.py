"""The model family of Stable Diffusion's VAE."""

from typing import Any

import torch
from torch import nn

from ...deploy.model.proxy import Kind
from ...deploy.report import Work
from .family import Family
from .work import by_layer


def vae() -> Family:
    from comfy.ldm.modules.diffusionmodules import model as sd

    def classify(path: str, module: nn.Module) -> Kind:
        if isinstance(module, sd.AttnBlock):  # The other attention functions size their chunks by free memory.
            return Kind.BLOCK if module.optimized_attention is sd.pytorch_attention else Kind.OTHER
        if isinstance(module, (sd.ResnetBlock, sd.Upsample, sd.Downsample, nn.Conv2d, nn.GroupNorm)):
            return Kind.BLOCK
        contains = type(module) is nn.Module or isinstance(module, (nn.ModuleList, sd.Encoder, sd.Decoder))
        return Kind.CONTAINER if contains else Kind.OTHER

    def work(network: Any, method: str) -> Work:
        """Estimates the work of each layer per latent pixel."""
        resamplers = {sd.Downsample: 1 / 4, sd.Upsample: 4}
        if method == "decode":
            levels = [f"up.{level}" for level in reversed(range(len(getattr(network.decoder, "up", ()))))]
            return by_layer(network, [f"decoder.{n}" for n in ("conv_in", "mid", *levels, "conv_out")], resamplers)
        levels_down = sum(isinstance(module, sd.Downsample) for module in network.modules())
        return by_layer(network, ["encoder"], resamplers, pixels=4**levels_down)

    return Family(
        "VAE",
        lambda network: isinstance(getattr(network, "decoder", None), sd.Decoder),
        classify,
        work,
        runs_on_proxy=True,
    )


def is_fused_by_comfyui(network: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether ComfyUI runs this VAE on its own fused kernels, as newer versions do for Flux 2.

    Those blocks overwrite their inputs to save memory.
    """
    from comfy.ldm.modules.diffusionmodules import model as sd

    return any(getattr(part, "fused_norm", False) for part in network.modules()) and sd.fused_norm_served(device, dtype)
