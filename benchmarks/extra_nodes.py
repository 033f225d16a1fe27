"""Nodes that only the benchmark needs. Import this after ComfyUI has started."""

from typing import Any

import comfy.sd
import comfy.utils
import torch
from comfy.ldm.modules.attention import optimized_attention
from comfy.patcher_extension import WrappersMP

from onediff_comfy.runner.bench.timing import Discard
from onediff_comfy.runner.standins import provide
from onediff_comfy.runner.standins.transformers import TRANSFORMERS, conditioning

first_calls: list[torch.Tensor] = []
"""Empty it, and it receives the UNet's next output."""


class ModelNode:
    RETURN_TYPES, FUNCTION = ("MODEL",), "apply"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",)}}


class FirstCall(ModelNode):
    def apply(self, model: Any) -> tuple[Any]:
        def keep(executor: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
            output = executor(*args, **kwargs)
            if not first_calls:
                first_calls.append(output.clone())
            return output

        model = model.clone()
        model.add_wrapper(WrappersMP.DIFFUSION_MODEL, keep)
        return (model,)


class ImagePrompt(ModelNode):
    """Like IPAdapter: every cross-attention reads sigma on the host and attends to four more tokens."""

    def apply(self, model: Any) -> tuple[Any]:
        def patch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
            weight = 0.5 if options["sigmas"].cpu()[0].item() > 0.5 else 0.25
            extra = optimized_attention(q, k[:, :4] * weight, v[:, :4] * weight, options["n_heads"])
            return optimized_attention(q, k, v, options["n_heads"]) + extra

        model = model.clone()
        for block in [("middle", 0), *((side, index) for side in ("input", "output") for index in range(9))]:
            model.set_model_attn2_replace(patch, *block)
        return (model,)


class SeededPrompt:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "draw"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"family": ("STRING",), "size": ("STRING",), "tokens": ("INT",), "seed": ("INT",)}}

    def draw(self, family: str, size: str, tokens: int, seed: int) -> tuple[Any]:
        # Flux's default guidance of 3.5 is rounded in bf16, and that would hide every other error against fp32.
        return (conditioning(TRANSFORMERS[family][size], tokens, seed, guidance=4.0),)


class SeededVideo:
    RETURN_TYPES, FUNCTION = ("LATENT",), "draw"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": dict.fromkeys(("frames", "height", "width"), ("INT",))}

    def draw(self, frames: int, height: int, width: int) -> tuple[Any]:
        return ({"samples": torch.randn(1, 16, frames, height, width, generator=torch.Generator().manual_seed(0))},)


class Fp32VaeLoader:
    RETURN_TYPES, FUNCTION = ("VAE",), "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae_name": ("STRING",)}}

    def load(self, vae_name: str) -> tuple[Any]:
        return (comfy.sd.VAE(comfy.utils.load_torch_file(provide(vae_name).as_posix()), dtype=torch.float32),)


NODES = {node.__name__: node for node in (FirstCall, ImagePrompt, SeededPrompt, SeededVideo, Fp32VaeLoader, Discard)}
