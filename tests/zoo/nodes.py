"""ComfyUI nodes that output the zoo's models and inputs. Import this after ComfyUI has started."""

from typing import Any

import torch

from . import building, inputs, upscalers
from .denoisers import DENOISERS
from .entries import sized
from .vaes import VAES

_SHAPE = ("INT", {"default": 0, "min": 0, "max": 1})


def _inputs(names: list[str], **more: Any) -> dict[str, Any]:
    return {"required": {"name": (names,), "size": (["tiny", "full"],), **more}}


class _ZooNode:
    CATEGORY, FUNCTION = "_for_testing", "make"


class ZooModel(_ZooNode):
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return _inputs([*DENOISERS]) | {"optional": {"form": (["", "int8"],)}}

    def make(self, name: str, size: str, form: str = "") -> tuple[Any]:
        return (building.load_model(name, size, form),)


class ZooPrompt(_ZooNode):
    """Outputs seeded conditioning. `shape` selects the latent, which inputs such as VACE's frames must match."""

    RETURN_TYPES = ("CONDITIONING",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return _inputs([*DENOISERS], seed=("INT", {"min": 0, "max": 2**63 - 1})) | {"optional": {"shape": _SHAPE}}

    def make(self, name: str, size: str, seed: int, shape: int = 0) -> tuple[Any]:
        return (inputs.conditioning(sized(DENOISERS, name, size), shape, seed),)


class ZooLatent(_ZooNode):
    RETURN_TYPES = ("LATENT",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return _inputs([*DENOISERS, *VAES], shape=_SHAPE)

    def make(self, name: str, size: str, shape: int) -> tuple[Any]:
        return (inputs.latent(sized(VAES, name, size) if name in VAES else sized(DENOISERS, name, size), shape),)


class ZooVae(_ZooNode):
    RETURN_TYPES = ("VAE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return _inputs([*VAES])

    def make(self, name: str, size: str) -> tuple[Any]:
        return (building.load_vae(name, size),)


class ZooUpscaler(_ZooNode):
    RETURN_TYPES = ("UPSCALE_MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return _inputs([*upscalers.UPSCALERS])

    def make(self, name: str, size: str) -> tuple[Any]:
        return (upscalers.load_upscaler(name, size),)


class ZooPicture(_ZooNode):
    RETURN_TYPES = ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": dict.fromkeys(("frames", "height", "width"), ("INT", {"min": 1, "max": 8192}))}

    def make(self, frames: int, height: int, width: int) -> tuple[Any]:
        return (torch.rand(frames, height, width, 3, generator=torch.Generator().manual_seed(0)),)


NODES: dict[str, type] = {
    node.__name__: node for node in (ZooModel, ZooPrompt, ZooLatent, ZooVae, ZooUpscaler, ZooPicture)
}
