"""The convolutional denoisers: Stable Diffusion's UNets and Stable Cascade."""

from dataclasses import replace
from typing import Any

from onediff_comfy.runner.standins.catalogue import FAMILIES

from .entries import POOLED, TOKENS, Denoiser, H, W, images, noise

_IMAGE = {"concat_latent_image": noise(1, 4, H, W)}


def _unet(family: str, **changes: Any) -> Denoiser:
    architecture = replace(FAMILIES[family]["tiny"], **changes)
    config = architecture.unet_config() | {"num_heads": -1, "num_head_channels": architecture.head_width}
    if architecture.video:
        return Denoiser(config, ((2, 4, 8, 8), (3, 4, 8, 16)), (1, 1, architecture.context), _IMAGE)
    return Denoiser(config, ((1, 4, 16, 16), (1, 4, 16, 24)), (1, TOKENS, architecture.context), POOLED)


UNETS: dict[str, Denoiser] = {
    "SD15": _unet("sd15"),
    "SD15_instructpix2pix": _unet("sd15", in_channels=8).but(_IMAGE),
    "Stable_Zero123": replace(
        _unet("sd15", in_channels=8, context=768).but(_IMAGE), context=(1, 1, 772),
        outer_weights={"cc_projection.weight": (768, 772), "cc_projection.bias": (768,)},
    ),
    "SD20": _unet("sd2"),
    "SD21UnclipL": _unet("sd2", adm=1536),
    "SD21UnclipH": _unet("sd2", adm=2048),
    "LotusD": _unet("sd2", adm=4),
    "SD_X4Upscaler": _unet("sd2", in_channels=7).but({"concat_image": noise(1, 3, H, W)}, num_classes=1000),
    "SDXL": _unet("sdxl"),
    "SDXL_instructpix2pix": _unet("sdxl", in_channels=8).but(_IMAGE),
    "SDXLRefiner": _unet("refiner"),
    "SSD1B": _unet("ssd1b"),
    "Segmind_Vega": _unet("sdxl", middle_depth=-1),
    "KOALA_700M": _unet("sdxl", middle_depth=-2),
    "KOALA_1B": _unet("sdxl", depths=(0, 2, 2)),
    "SVD_img2vid": _unet("svd"),
    "SV3D_u": _unet("svd", adm=256),
    "SV3D_p": _unet("svd", adm=1280),
    "Stable_Cascade_C": Denoiser(
        {"c_cond": 64, "c_hidden": [64, 64], "nhead": [2, 2], "blocks": [[2, 2], [2, 2]], "c_clip_text": 32,
         "c_clip_text_pooled": 32},
        images(16), conditioning=POOLED,
    ),
    "Stable_Cascade_B": Denoiser(
        {"c_cond": 64, "c_hidden": [32, 32, 64, 64], "nhead": [-1, -1, 2, 2], "blocks": [[1, 1, 2, 1], [1, 2, 1, 1]],
         "block_repeat": [[1, 1, 1, 1], [2, 2, 1, 1]], "c_clip": 32},
        images(4, 4), conditioning=POOLED | {"stable_cascade_prior": noise(1, 16, 3, 3)},
    ),
}  # fmt: skip
