"""Generates a zoo entry's seeded latents and conditioning."""

from types import SimpleNamespace
from typing import Any

import torch

from .entries import Axis, Denoiser, Seeded, Shape, Vae

_VOCABULARY = 1000


def latent(entry: Denoiser | Vae, shape: int) -> dict[str, Any]:
    generator, sizes = torch.Generator().manual_seed(0), entry.latents[shape]
    if isinstance(sizes, list):
        from comfy.nested_tensor import NestedTensor  # Older versions of ComfyUI lack it.

        return {"samples": NestedTensor([torch.randn(each, generator=generator) for each in sizes])}
    if isinstance(entry, Denoiser) and entry.starts_empty:
        return {"samples": torch.zeros(sizes)}
    result = {"samples": torch.randn(sizes, generator=generator)}
    if isinstance(entry, Denoiser) and entry.keeps_first_frame:
        result["noise_mask"] = torch.ones(1, 1, *sizes[2:])
        result["noise_mask"][:, :, 0] = 0
    return result


def conditioning(entry: Denoiser, shape: int, seed: int) -> list[Any]:
    generator, sizes = torch.Generator().manual_seed(seed), entry.latents[shape]
    context = torch.randn(entry.context, generator=generator)
    first = sizes[0] if isinstance(sizes, list) else sizes
    drawn = {key: _drawn(value, first, generator) for key, value in entry.conditioning.items()}
    # The default guidance of Flux and Hunyuan is rounded in bf16, which would hide every other error against fp32.
    return [[context, {"pooled_output": None, "guidance": 4.0} | drawn]]


def _drawn(value: Any, latent: Shape, generator: torch.Generator) -> Any:
    if isinstance(value, list):
        return [_drawn(each, latent, generator) for each in value]
    if not isinstance(value, Seeded):
        return value
    shape = [round(latent[n.index] * n.times) + n.plus if isinstance(n, Axis) else n for n in value.shape]
    if value.kind in ("ones", "mask"):
        return torch.ones(shape, dtype=torch.long if value.kind == "mask" else torch.float32)
    if value.kind == "tokens":
        return torch.randint(1, _VOCABULARY, shape, generator=generator)
    noise = torch.randn(shape, generator=generator)
    return SimpleNamespace(penultimate_hidden_states=noise) if value.kind == "vision" else noise
