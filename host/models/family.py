"""Which of ComfyUI's modules are blocks, and how they are called."""

import functools
from pathlib import Path
from typing import Any

from torch import nn

from ...deploy.call import Call
from ...deploy.context import Policy
from ...deploy.guards.trust import trusting
from ...deploy.proxy import Classify, Kind
from ..patches.block_call import TransformerCall


@functools.cache
def policy() -> Policy:
    import comfy.model_management as manager
    import einops
    from comfy.ldm.modules.attention import SpatialTransformer

    def call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return (TransformerCall if isinstance(module, SpatialTransformer) else Call)(module, args, kwargs)

    comfy = Path(manager.__file__).parent
    stranger = trusting(comfy, comfy.with_name("comfy_extras"), Path(einops.__file__).parent)
    return Policy(stranger, call, manager.throw_exception_if_processing_interrupted, channels_last=True)


HINT = "input_hint_block"


@functools.cache
def diffusion_cast() -> Classify:
    """For a UNet and for a ControlNet, which is built from the same parts."""
    from comfy.controlnet import ControlLoraOps
    from comfy.ldm.modules.attention import SpatialTransformer
    from comfy.ldm.modules.diffusionmodules import openaimodel as unet

    blocks = (unet.ResBlock, SpatialTransformer, unet.Upsample, unet.Downsample, nn.Conv2d, ControlLoraOps.Conv2d)
    containers = (nn.ModuleList, unet.TimestepEmbedSequential)

    def cast(path: str, module: nn.Module) -> Kind:
        if path in ("time_embed", "label_emb", "out", HINT) or isinstance(module, blocks):
            return Kind.BLOCK
        return Kind.CONTAINER if isinstance(module, containers) else Kind.OTHER

    return cast


def layer_caller() -> object:
    """The function that is handed a UNet's or a ControlNet's layers. Some packs swap it for each call."""
    from comfy.ldm.modules.diffusionmodules import openaimodel as unet

    return getattr(unet, "forward_timestep_embed", None)


@functools.cache
def vae_cast() -> Classify:
    from comfy.ldm.modules.diffusionmodules import model as vae

    blocks = (vae.ResnetBlock, vae.Upsample, vae.Downsample, nn.Conv2d, nn.GroupNorm)

    def cast(path: str, module: nn.Module) -> Kind:
        if isinstance(module, vae.AttnBlock):  # The other attention functions size their chunks by free memory.
            return Kind.BLOCK if module.optimized_attention is vae.pytorch_attention else Kind.OTHER
        if isinstance(module, blocks):
            return Kind.BLOCK
        conducts = type(module) is nn.Module or isinstance(module, (nn.ModuleList, vae.Encoder, vae.Decoder))
        return Kind.CONTAINER if conducts else Kind.OTHER

    return cast
