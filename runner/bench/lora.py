"""A seeded LoRA for any checkpoint, so that a change of LoRA can be timed without the user's files."""

from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

_UNET = "model.diffusion_model."


def write_lora(checkpoint: Path, lora: Path, rank: int = 16) -> None:
    """Writes a LoRA that patches every attention layer of `checkpoint`."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    with safe_open(checkpoint, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            if key.startswith(_UNET) and ".attn" in key and key.endswith(".weight"):
                outputs, inputs = file.get_slice(key).get_shape()
                name = "lora_unet_" + key.removeprefix(_UNET).removesuffix(".weight").replace(".", "_")
                tensors[f"{name}.lora_up.weight"] = torch.randn(outputs, rank, generator=generator) * 0.05
                tensors[f"{name}.lora_down.weight"] = torch.randn(rank, inputs, generator=generator) * inputs**-0.5
    save_file(tensors, lora)
