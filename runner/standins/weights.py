"""Draws a stand-in's weights and writes its file."""

import json
import math
import zlib
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest.mock import patch

import comfy.model_management
import torch
from comfy.cldm.cldm import ControlNet
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

from .catalogue import StandIn
from .loading import MARK, model_class, vae_config

Shapes = dict[str, tuple[int, ...]]


def write(stand_in: StandIn, path: Path) -> None:
    """Writes fp16 safetensors one tensor at a time, so that a full-size file needs little memory."""
    shapes = shapes_of(stand_in)
    # A tiny file is drawn on the CPU, to be the same on every machine.
    device = torch.device("cpu") if stand_in.size == "tiny" else comfy.model_management.get_torch_device()
    generator = torch.Generator(device).manual_seed(zlib.crc32(repr(stand_in).encode()))
    with path.open("wb") as file:
        file.write(_header(shapes))
        for name, shape in shapes.items():
            file.write(_draw(name, shape, generator).half().cpu().numpy().data)


def shapes_of(stand_in: StandIn) -> Shapes:
    config = model_class(stand_in.architecture)(stand_in.architecture.unet_config())
    with torch.device("meta"), _eager_layers():
        if stand_in.is_controlnet:
            parts = {"": ControlNet(hint_channels=3, **config.unet_config)}
        else:
            parts = {
                "model.diffusion_model.": UNetModel(**config.unet_config),
                config.vae_key_prefix[0]: AutoencoderKL(**vae_config(stand_in.size)),
            }
            if target := config.clip_target():
                parts[config.text_encoder_key_prefix[0]] = target.clip(device="meta", model_options={})
    shapes = {
        prefix + name: tuple(tensor.shape)
        for prefix, module in parts.items()
        for name, tensor in module.state_dict().items()
    }
    if not stand_in.is_controlnet:
        shapes[config.vae_key_prefix[0] + MARK if stand_in.size == "tiny" else MARK] = (1,)
    return shapes


def _eager_layers() -> AbstractContextManager[object]:
    """Under dynamic VRAM a layer has no weight until a file is loaded into it."""
    memory = getattr(comfy, "memory_management", None)
    return patch.object(memory, "aimdo_enabled", False) if memory else nullcontext()


def _draw(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Keeps activations near unit size, and leaves no layer at zero, where a dropped patch would go unseen."""
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) > 1:
        # The hint passes through seven SiLUs with no normalisation, and each would halve it.
        gain = 1.7 if name.startswith("input_hint_block") else 1.0
        return noise.mul_(gain * math.prod(shape[1:]) ** -0.5)
    return 1 + 0.1 * noise if name.endswith(".weight") else 0.05 * noise


def _header(shapes: Shapes) -> bytes:
    entries, start = {}, 0
    for name, shape in shapes.items():
        end = start + 2 * math.prod(shape)
        entries[name] = {"dtype": "F16", "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
