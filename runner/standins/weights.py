"""Generates a stand-in's seeded weights and writes its safetensors file."""

import importlib
import inspect
import json
import math
import re
import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import comfy.model_management
import torch
from comfy.cldm.cldm import ControlNet
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.wan.vae import WanVAE

from ...graph.swap import swapped
from .catalogue import Lora, Quantised, StandIn, Upscaler, WanVae
from .loading import MARK, mark_of, model_class, transformer_class, vae_config

Shapes = dict[str, tuple[int, ...]]

_PARAMS_CLASSES = {
    "flux": "ldm.flux.model.FluxParams",
    "flux2": "ldm.flux.model.FluxParams",
    "chroma": "ldm.chroma.model.ChromaParams",
    "chroma_radiance": "ldm.chroma_radiance.model.ChromaRadianceParams",
    "hunyuan_video": "ldm.hunyuan_video.model.HunyuanVideoParams",
}
"""The dataclass that validates a model's config, by the config's `image_model`."""
_NEWER_FIELDS: dict[str, object] = {
    "txt_ids_dims": [], "vec_in_dim": None, "meanflow_sum": False, "use_x0": False, "use_sequential_txt_ids": False
}  # fmt: skip
"""Defaults for the config fields that some versions of ComfyUI require and the others reject."""
FORMATS = {"int8": ("int8_tensorwise", torch.int8, 127), "fp8": ("float8_e4m3fn", torch.float8_e4m3fn, 448)}
"""For each quantised form: ComfyUI's name for the format, its storage dtype and its largest value."""
_CLIPPED_AT = 4.5
"""The number of standard deviations at which a quantised weight is clipped."""
_SAFETENSORS_DTYPES = {
    torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int8: "I8", torch.float8_e4m3fn: "F8_E4M3"
}  # fmt: skip
_ATTENTION_IN_A_UNET = re.compile(r"model\.diffusion_model\.(.*\.attn[12]\.to_(?:q|k|v|out\.0))\.weight")
_WEIGHT_IN_A_BLOCK = re.compile(r"(\w*(?:blocks|layers)\.\d+\..*)\.weight")


def write(stand_in: StandIn, path: Path) -> None:
    """Writes safetensors one tensor at a time, so that a full-size file needs little memory."""
    shapes, half = shapes_of(stand_in), torch.bfloat16 if stand_in.is_transformer else torch.float16
    form = getattr(stand_in, "form", "int8")
    layers = _target_layers(stand_in, shapes) if isinstance(stand_in, Quantised) else {}
    scales = {name: quantisation_scale(form, shapes[name][1]) for name in layers}
    entries = {f"{name}_scale": ((), torch.float32) for name in scales} | {
        name: (shape, FORMATS[form][1] if name in scales else half) for name, shape in shapes.items()
    }
    generator = seeded_generator(stand_in.size, zlib.crc32(repr(stand_in).encode()))
    with path.open("wb") as file:
        file.write(_header(entries, quantisation_metadata(form, list(layers.values()))))
        file.write(torch.tensor(list(scales.values())).numpy().data)
        for name, shape in shapes.items():
            weight = draw(name, shape, generator)
            if name in scales:
                weight = quantised(weight, form)
            file.write(weight.to(entries[name][1]).flatten().view(torch.uint8).cpu().numpy().data)


def seeded_generator(size: str, seed: int) -> torch.Generator:
    """Returns a generator on ComfyUI's device. A tiny model's is on the CPU, to be the same on every machine."""
    return torch.Generator("cpu" if size == "tiny" else comfy.model_management.get_torch_device()).manual_seed(seed)


def quantisation_scale(form: str, in_features: int) -> float:
    return _CLIPPED_AT * in_features**-0.5 / FORMATS[form][2]


def quantised(weight: torch.Tensor, form: str) -> torch.Tensor:
    """Quantises a matrix from `draw` with a per-tensor scale. It overwrites `weight`."""
    _, dtype, largest = FORMATS[form]
    return weight.div_(quantisation_scale(form, weight.shape[1])).round_().clamp_(-largest, largest).to(dtype)


def quantisation_metadata(form: str, layers: list[str]) -> dict[str, str]:
    """Returns the file metadata that tells ComfyUI which layers are quantised."""
    formats = {layer: {"format": FORMATS[form][0]} for layer in layers}
    return {"_quantization_metadata": json.dumps({"layers": formats})} if layers else {}


def comfy_class(path: str) -> Any:
    """Imports a class by its dotted path under `comfy`."""
    module, _, name = f"comfy.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def required_defaults(unet_config: dict[str, Any]) -> dict[str, object]:
    """Returns defaults for the newer config fields that this version of ComfyUI requires of the model."""
    params = _PARAMS_CLASSES.get(unet_config.get("image_model", ""))
    fields = set(inspect.signature(comfy_class(params)).parameters) if params else set()
    return {key: value for key, value in _NEWER_FIELDS.items() if key in fields}


def empty_network(config: Any, device: str = "meta", state: dict[str, torch.Tensor] | None = None) -> torch.nn.Module:
    """Builds a model config's network with uninitialised weights, in the dtypes of a bf16 file."""
    config.set_inference_dtype(torch.bfloat16, None)
    with eager_layers():
        return config.get_model(state or {}, device=device).diffusion_model


def shapes_of(stand_in: StandIn) -> Shapes:
    if isinstance(stand_in, Upscaler):
        return _upscaler_shapes(stand_in)
    if isinstance(stand_in, WanVae):
        return _wan_vae_shapes(stand_in)
    shapes = _transformer_shapes(stand_in) if stand_in.is_transformer else _model_shapes(stand_in)
    return _lora_shapes(stand_in, shapes) if isinstance(stand_in, Lora) else shapes


def _network_shapes(network: torch.nn.Module) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}


def _upscaler_shapes(upscaler: Upscaler) -> Shapes:
    from spandrel.architectures.ESRGAN import ESRGAN  # ComfyUI runs without this package.

    filters, blocks = (8, 2) if upscaler.size == "tiny" else (64, 23)
    with torch.device("meta"):
        network = ESRGAN(num_filters=filters, num_blocks=blocks, scale=upscaler.scale)
    return _network_shapes(network)


def _wan_vae_shapes(vae: WanVae) -> Shapes:
    with torch.device("meta"), eager_layers():
        network = WanVAE(dim=vae.architecture, z_dim=16, temperal_downsample=[False, True, True])
    mark = {mark_of("wan_vae", "tiny"): (1,)} if vae.size == "tiny" else {}
    return _network_shapes(network) | mark


def _target_layers(stand_in: StandIn, model: Shapes) -> dict[str, str]:
    """Maps each weight that a LoRA patches or a file quantises to its layer's path in the network."""
    target = _WEIGHT_IN_A_BLOCK if stand_in.is_transformer else _ATTENTION_IN_A_UNET
    return {name: match[1] for name, shape in model.items() if len(shape) == 2 and (match := target.fullmatch(name))}


def _lora_shapes(lora: Lora, model: Shapes) -> Shapes:
    shapes: Shapes = {}
    rank = 4 if lora.size == "tiny" else 32
    for name, layer in _target_layers(lora, model).items():
        shapes[f"diffusion_model.{layer}.lora_up.weight"] = (model[name][0], rank)
        shapes[f"diffusion_model.{layer}.lora_down.weight"] = (rank, model[name][1])
    return shapes


def _transformer_shapes(stand_in: StandIn) -> Shapes:
    mark = mark_of(stand_in.family, stand_in.size)
    architecture = stand_in.architecture
    config = transformer_class(architecture, mark)(required_defaults(architecture.config) | architecture.config)
    shapes = _network_shapes(empty_network(config))
    # Flux's files call a norm's weight its scale, and every version of ComfyUI accepts that name.
    renamed = {re.sub(r"(query|key)_norm\.weight$", r"\1_norm.scale", name): each for name, each in shapes.items()}
    return renamed | {mark: (1,)}


def _model_shapes(stand_in: StandIn) -> Shapes:
    config = model_class(stand_in.architecture)(stand_in.architecture.unet_config())
    with torch.device("meta"), eager_layers():
        if stand_in.is_controlnet:
            parts = {"": ControlNet(hint_channels=3, **config.unet_config)}
        else:
            parts = {
                "model.diffusion_model.": UNetModel(**config.unet_config),
                config.vae_key_prefix[0]: AutoencoderKL(**vae_config(stand_in.size)),
            }
            if target := config.clip_target():
                parts[config.text_encoder_key_prefix[0]] = target.clip(device="meta", model_options={})
    shapes = {prefix + name: shape for prefix, part in parts.items() for name, shape in _network_shapes(part).items()}
    if not stand_in.is_controlnet:
        shapes[config.vae_key_prefix[0] + MARK if stand_in.size == "tiny" else MARK] = (1,)
    return shapes


def eager_layers() -> AbstractContextManager[object]:
    """Makes new layers allocate their weights. Under dynamic VRAM they otherwise have none until a file is loaded."""
    memory = getattr(comfy, "memory_management", None)
    return swapped(memory, "aimdo_enabled", False) if memory else nullcontext()


def draw(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Returns a random weight that keeps activations near unit scale.

    No layer is zero-initialised, because a dropped patch would go unnoticed there.
    """
    noise = torch.randn(shape, generator=generator, device=generator.device)
    if name.endswith(".gamma"):
        return 1 + 0.1 * noise
    if len(shape) > 1:
        # The hint passes through seven SiLUs with no normalisation, and each would halve it.
        gain = 1.7 if name.startswith("input_hint_block") else 1.0
        gain *= 0.25 if name.endswith("lora_up.weight") else 1.0  # A LoRA is small beside the weight that it patches.
        return noise.mul_(gain * math.prod(shape[1:]) ** -0.5)
    return 1 + 0.1 * noise if name.endswith((".weight", "_norm.scale")) else 0.05 * noise


def _header(tensors: Mapping[str, tuple[tuple[int, ...], torch.dtype]], metadata: dict[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    start = 0
    for name, (shape, dtype) in tensors.items():
        end = start + dtype.itemsize * math.prod(shape)
        entries[name] = {"dtype": _SAFETENSORS_DTYPES[dtype], "shape": shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
