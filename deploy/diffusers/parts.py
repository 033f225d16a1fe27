"""Lists the block and container classes of diffusers' Stable Diffusion models, and the libraries that are trusted."""

import importlib.util
from pathlib import Path

from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from diffusers.models.attention_processor import Attention
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.controlnets.controlnet import ControlNetConditioningEmbedding
from diffusers.models.controlnets.multicontrolnet import MultiControlNetModel
from diffusers.models.downsampling import Downsample2D
from diffusers.models.embeddings import TimestepEmbedding
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.transformers.transformer_2d import Transformer2DModel
from diffusers.models.unets import unet_2d_blocks
from diffusers.models.upsampling import Upsample2D
from torch import nn

from ..guards.trust import Trust
from ..model.proxy import Kind

CONTROLNETS = (ControlNetModel, MultiControlNetModel)
WITH_A_RECORD = (UNet2DConditionModel, AutoencoderKL, *CONTROLNETS)
LORA_SCALES = ("scaling",)
"""For hotswapping, peft keeps each LoRA's scale as a tensor in this dict."""

_BLOCKS = (
    *(ResnetBlock2D, Transformer2DModel, Attention, Upsample2D, Downsample2D),
    *(TimestepEmbedding, ControlNetConditioningEmbedding, nn.Conv2d, nn.GroupNorm),
)
# These accept channels-last tensors and set no attribute in their forward, which a proxy would lose.
_CONTAINERS = (nn.ModuleList, nn.SiLU, ControlNetModel, Encoder, Decoder)

_LIBRARIES = filter(None, map(importlib.util.find_spec, ("diffusers", "peft")))
trust = Trust(*(Path(library.origin).parent for library in _LIBRARIES if library.origin))


def classify(module: nn.Module) -> Kind:
    if isinstance(module, _BLOCKS):
        return Kind.BLOCK
    contains = isinstance(module, _CONTAINERS) or type(module).__module__ == unet_2d_blocks.__name__
    return Kind.CONTAINER if contains else Kind.OTHER
