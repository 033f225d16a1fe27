"""The family record of Stable Diffusion's VAE."""

import torch
from torch import nn

from ...deploy.proxy import Kind
from .family import Family


def vae() -> Family:
    from comfy.ldm.modules.diffusionmodules import model as sd

    def classify(path: str, module: nn.Module) -> Kind:
        if isinstance(module, sd.AttnBlock):  # The other attention functions size their chunks by free memory.
            return Kind.BLOCK if module.optimized_attention is sd.pytorch_attention else Kind.OTHER
        if isinstance(module, (sd.ResnetBlock, sd.Upsample, sd.Downsample, nn.Conv2d, nn.GroupNorm)):
            return Kind.BLOCK
        contains = type(module) is nn.Module or isinstance(module, (nn.ModuleList, sd.Encoder, sd.Decoder))
        return Kind.CONTAINER if contains else Kind.OTHER

    return Family("VAE", lambda network: isinstance(getattr(network, "decoder", None), sd.Decoder), classify)


def is_fused_by_comfyui(network: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Newer ComfyUI runs Flux 2's VAE on kernels of its own, whose blocks overwrite their inputs to save memory."""
    from comfy.ldm.modules.diffusionmodules import model as sd

    return any(getattr(part, "fused_norm", False) for part in network.modules()) and sd.fused_norm_served(device, dtype)
