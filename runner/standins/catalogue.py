"""The model families that have stand-ins, and the names of their files."""

import re
from dataclasses import dataclass, replace
from typing import Any

from .transformers import TRANSFORMERS, TransformerArchitecture

_SCALAR_EMBEDDING_DIM = 256  # The embedding size of each scalar that SDXL and SVD are conditioned on.


@dataclass(frozen=True)
class Architecture:
    """The sizes of a Stable Diffusion UNet and of its text encoders."""

    family: str
    """The name of the class in `comfy.supported_models`."""
    width: int
    multipliers: tuple[int, ...]
    depths: tuple[int, ...]
    """The number of transformer blocks after each ResBlock, by level."""
    middle_depth: int
    text_widths: tuple[tuple[str, int], ...]
    """Each text encoder's name and hidden size. Their outputs are concatenated to form the context."""
    context: int
    adm: int | None = None
    output_depths: tuple[int, ...] | None = None
    """The transformer depth of each output block, last block first. None mirrors the input blocks."""
    head_width: int | None = None
    """The attention head dimension. None keeps the family's default."""
    res_blocks: int = 2
    in_channels: int = 4
    linear_projections: bool = True
    video: bool = False

    def unet_config(self) -> dict[str, Any]:
        """Returns the UNet config that ComfyUI would detect from a file."""
        mirrored = [depth for depth in self.depths for _ in range(self.res_blocks + 1)]
        config = {
            "image_size": 32,
            "use_spatial_transformer": True,
            "legacy": False,
            "in_channels": self.in_channels,
            "out_channels": 4,
            "model_channels": self.width,
            "channel_mult": list(self.multipliers),
            "num_res_blocks": [self.res_blocks] * len(self.multipliers),
            "transformer_depth": [depth for depth in self.depths for _ in range(self.res_blocks)],
            "transformer_depth_output": list(self.output_depths or mirrored),
            "transformer_depth_middle": self.middle_depth,
            "context_dim": self.context,
            "adm_in_channels": self.adm,
            "num_classes": "sequential" if self.adm else None,
            "use_linear_in_transformer": self.linear_projections,
            "use_temporal_attention": self.video,
            "use_temporal_resblock": self.video,
        }
        if self.video:
            config |= {
                "extra_ff_mix_layer": True,
                "use_spatial_context": True,
                "merge_strategy": "learned_with_images",
                "video_kernel_size": [3, 1, 1],
            }
        return config


def _full_and_tiny(full: Architecture, **changes: Any) -> dict[str, Architecture]:
    """Returns `full` and a tiny version: the same levels and attention sites, 32 channels, one ResBlock a level."""
    text_widths = tuple((name, 32) for name, _ in full.text_widths)
    # A pooled text embedding is part of the vector conditioning.
    adm = full.adm and full.adm - dict(full.text_widths).get("clip_g", 0) + dict(text_widths).get("clip_g", 0)
    tiny = replace(full, width=32, res_blocks=1, head_width=16, text_widths=text_widths, adm=adm)
    return {"full": full, "tiny": replace(tiny, context=32 * max(len(text_widths), 1), **changes)}


_SDXL = Architecture(
    "SDXL", 320, (1, 2, 4), (0, 2, 10), 10, (("clip_l", 768), ("clip_g", 1280)), 2048, 1280 + 6 * _SCALAR_EMBEDDING_DIM
)
_REFINER = Architecture(
    "SDXLRefiner", 384, (1, 2, 4, 4), (0, 4, 4, 0), 4, (("clip_g", 1280),), 1280, 1280 + 5 * _SCALAR_EMBEDDING_DIM
)
_SSD1B = replace(_SDXL, family="SSD1B", depths=(0, 2, 4), middle_depth=-1, output_depths=(0, 0, 0, 1, 1, 2, 10, 4, 4))
_SD15 = Architecture("SD15", 320, (1, 2, 4, 4), (1, 1, 1, 0), 1, (("clip_l", 768),), 768, linear_projections=False)
_SD2 = Architecture("SD20", 320, (1, 2, 4, 4), (1, 1, 1, 0), 1, (("clip_h", 1024),), 1024)
_SVD = replace(_SD2, family="SVD_img2vid", text_widths=(), adm=3 * _SCALAR_EMBEDDING_DIM, in_channels=8, video=True)

FAMILIES = {
    "sdxl": _full_and_tiny(_SDXL, depths=(0, 1, 2), middle_depth=2),
    "sdxl_inpaint": _full_and_tiny(replace(_SDXL, in_channels=9), depths=(0, 1, 2), middle_depth=2),
    "ssd1b": _full_and_tiny(_SSD1B, depths=(0, 1, 1), output_depths=(0, 0, 1, 1, 2, 1)),
    "refiner": _full_and_tiny(_REFINER, depths=(0, 1, 1, 0), middle_depth=1),
    "sd15": _full_and_tiny(_SD15),
    "sd15_inpaint": _full_and_tiny(replace(_SD15, in_channels=9)),
    "sd2": _full_and_tiny(_SD2),
    "svd": _full_and_tiny(_SVD),
}

WAN_VAE_WIDTHS = {"full": 96, "tiny": 16}

_NAME = re.compile(
    rf"(tiny|full)(?:_({'|'.join([*FAMILIES, *TRANSFORMERS])}))?"
    r"(?:_(controlnet|lora|wan_vae|int8|fp8|upscaler_x([1248])))?(?:_([a-z]))?\.safetensors"
)


@dataclass(frozen=True)
class StandIn:
    size: str
    family: str
    is_controlnet: bool
    variant: str
    """A letter that selects the seed. Variants differ in nothing else."""

    @property
    def architecture(self) -> Any:
        return (FAMILIES.get(self.family) or TRANSFORMERS[self.family])[self.size]

    @property
    def is_transformer(self) -> bool:
        return isinstance(self.architecture, TransformerArchitecture)

    @property
    def folder(self) -> str:
        return "controlnet" if self.is_controlnet else "diffusion_models" if self.is_transformer else "checkpoints"


class Lora(StandIn):
    """A LoRA for the attention layers of its family's UNet, or for every linear layer in a transformer's blocks."""

    folder = "loras"


@dataclass(frozen=True)
class Quantised(StandIn):
    """A transformer whose blocks' linear layers are stored in one of ComfyUI's own quantised formats."""

    form: str


class WanVae(StandIn):
    folder = "vae"

    @property
    def architecture(self) -> int:
        return WAN_VAE_WIDTHS[self.size]


@dataclass(frozen=True)
class Upscaler(StandIn):
    """An ESRGAN, which is the same for every family."""

    scale: int
    folder = "upscale_models"


def parse(name: str) -> StandIn | None:
    """Parses `SIZE[_FAMILY][_KIND][_LETTER].safetensors`, or returns None. The default family is SDXL."""
    if not (match := _NAME.fullmatch(name)):
        return None
    size, family, kind, scale, variant = match.groups()
    if kind not in (None, "lora") and (family in TRANSFORMERS) != (kind in ("int8", "fp8")):
        return None
    fields = (size, family or "sdxl", kind == "controlnet", variant or "a")
    if kind in ("int8", "fp8"):
        return Quantised(*fields, kind)
    return Upscaler(*fields, int(scale)) if scale else {"lora": Lora, "wan_vae": WanVae}.get(kind, StandIn)(*fields)
