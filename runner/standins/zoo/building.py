"""Draws an entry's state dict and passes it to ComfyUI's own loader. Only detection and fixed sizes are replaced."""

import copy
import functools
import importlib
import inspect
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.model_detection
import comfy.model_management
import comfy.quant_ops
import comfy.sd
import comfy.supported_models
import torch

from ....graph.swap import swapped
from ..weights import _CLIPPED_AT, _FORMATS, _draw, eager_layers
from .denoisers import DENOISERS
from .entries import Denoiser, Overrides, sized
from .vaes import VAES

StateDict = dict[str, torch.Tensor]

_PARAMS = {
    "flux": "ldm.flux.model.FluxParams",
    "flux2": "ldm.flux.model.FluxParams",
    "chroma": "ldm.chroma.model.ChromaParams",
    "chroma_radiance": "ldm.chroma_radiance.model.ChromaRadianceParams",
    "hunyuan_video": "ldm.hunyuan_video.model.HunyuanVideoParams",
}
_NEWER_PARAMS: dict[str, object] = {
    "txt_ids_dims": [], "vec_in_dim": None, "meanflow_sum": False, "use_x0": False, "use_sequential_txt_ids": False
}  # fmt: skip
"""Some versions of ComfyUI demand these fields, and the others refuse them."""

_IN_A_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d+\.")
_NEAR_ONE = re.compile(r"(running_var|_std|std-of-means|vae_scale|alpha|norms\.\d+\.scale)$")
_WEIGHT_NORM = re.compile(r"(weight_g|weight\.original0)$")
_FIXED_FILTER = re.compile(r"(wavelets|_arange|\.filter|\.kernel|\.window|\.fb)$")


def is_available(name: str) -> bool:
    """Whether this version of ComfyUI has the network of an entry in either table."""
    if name in DENOISERS:
        return hasattr(comfy.supported_models, name)
    try:
        return all(map(_find, VAES[name].overrides))
    except ModuleNotFoundError:
        return False


def load_model(name: str, size: str, form: str = "", **options: Any) -> Any:
    """`options` go to the stock loader, which ComfyUI calls again to leave dynamic VRAM."""
    _require(name)
    entry = sized(DENOISERS, name, size)
    network = _empty_network(name, entry, "cpu" if size == "tiny" else "meta")
    quantised = _linear_layers(network, form) if form else []
    weights = _weights(name, size, network.state_dict() | _outer(entry), {f"{layer}.weight" for layer in quantised})
    described = json.dumps({"layers": {layer: {"format": _FORMATS["int8"][0]} for layer in quantised}})
    config = _model_config(name, entry)
    with (
        _overridden(entry.overrides),
        swapped(comfy.model_detection, "unet_prefix_from_state_dict", lambda weights: "model.diffusion_model."),
        swapped(comfy.model_detection, "detect_unet_config", lambda *args, **kwargs: config.unet_config),
        swapped(comfy.model_detection, "model_config_from_unet_config", lambda *args, **kwargs: config),
    ):
        metadata = {"_quantization_metadata": described} if quantised else None
        patcher = comfy.sd.load_diffusion_model_state_dict(weights, metadata=metadata, **options)
    patcher.cached_patcher_init = (load_model, (name, size, form))
    return patcher


def load_vae(name: str, size: str) -> Any:
    _require(name)
    entry = sized(VAES, name, size)
    marks = {key: torch.zeros(shape) for key, shape in entry.marks.items()}
    metadata = {"config": json.dumps(entry.config)} if entry.config else None
    with _overridden(entry.overrides):
        # The marks alone make the loader build the network, which names the weights to draw.
        with eager_layers(), swapped(torch.nn.Module, "load_state_dict", lambda *args, **kwargs: ([], [])):
            empty = comfy.sd.VAE(dict(marks), device=torch.device("cpu"), dtype=torch.float32, metadata=metadata)
        dtype = comfy.model_management.vae_dtype(comfy.model_management.vae_device(), empty.working_dtypes)
        weights = _weights(name, size, marks | empty.first_stage_model.state_dict(), set(), entry.gain)
        weights = {key: each.to(dtype) if each.is_floating_point() else each for key, each in weights.items()}
        return comfy.sd.VAE(weights, metadata=metadata)


def _require(name: str) -> None:
    if not is_available(name):
        raise ValueError(f"this version of ComfyUI has no {name}")


def _empty_network(name: str, entry: Denoiser, device: str) -> torch.nn.Module:
    """The network with unset weights, in the dtypes of a bf16 file. Some networks cannot be built on `meta`."""
    config = _model_config(name, entry)
    config.set_inference_dtype(torch.bfloat16, None)
    with _overridden(entry.overrides), eager_layers():
        return config.get_model(_outer(entry), device=device).diffusion_model


def _model_config(name: str, entry: Denoiser) -> Any:
    family = getattr(comfy.supported_models, name)
    settings = family.unet_config | entry.unet_config
    if params := _PARAMS.get(settings.get("image_model")):
        fields = inspect.signature(_find(params)).parameters
        settings = {key: value for key, value in _NEWER_PARAMS.items() if key in fields} | settings
    config = family(copy.deepcopy(settings))
    config.unet_config |= {key: value for key, value in entry.unet_config.items() if key in family.unet_extra_config}
    return config


def _outer(entry: Denoiser) -> StateDict:
    return {key: torch.zeros(shape) for key, shape in entry.outer_weights.items()}


def _linear_layers(network: torch.nn.Module, form: str) -> list[str]:
    """The blocks' linear layers that come from `comfy.ops`, which alone can be quantised."""
    if form != "int8" or _FORMATS[form][0] not in comfy.quant_ops.QUANT_ALGOS:
        raise ValueError(f"the zoo has no form {form!r} on this version of ComfyUI")
    return [
        path
        for path, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear) and hasattr(layer, "comfy_cast_weights") and _IN_A_BLOCK.search(path)
    ]


def _weights(name: str, size: str, blanks: StateDict, quantised: set[str], gain: float = 1) -> StateDict:
    # A tiny model is drawn on the CPU, to be the same on every machine.
    generator = torch.Generator("cpu" if size == "tiny" else comfy.model_management.get_torch_device())
    _, narrow, largest = _FORMATS["int8"]
    weights = {}
    for key, blank in blanks.items():
        generator.manual_seed(zlib.crc32(f"{name}.{key}".encode()))
        if key in quantised:
            scale = _CLIPPED_AT * blank.shape[1] ** -0.5 / largest
            weights[f"{key}_scale"] = torch.tensor(scale)
            steps = _weight(key, blank, generator).div_(scale).round_()
            weights[key] = steps.clamp_(-largest, largest).to(narrow).cpu()
        elif _FIXED_FILTER.search(key) or not blank.is_floating_point() or not blank.numel():
            weights[key] = blank
        else:
            # Rounding to bf16 gives a model the same values in whichever dtype it is loaded.
            weight = _weight(key, blank, generator).mul_(gain if blank.ndim > 1 else 1)
            weights[key] = weight.bfloat16().cpu().to(blank.dtype)
    return weights


def _weight(key: str, blank: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if key.endswith(("inv_freq", "rope.freqs")):
        return torch.logspace(0, -4, len(blank))
    if _NEAR_ONE.search(key):
        return 1 + 0.1 * torch.randn(blank.shape, generator=generator, device=generator.device)
    if _WEIGHT_NORM.search(key):  # Audio VAEs have no normalisation, so a gain of one would grow with each block.
        return 0.5 + 0.05 * torch.randn(blank.shape, generator=generator, device=generator.device)
    return _draw(key, tuple(blank.shape), generator)


@contextmanager
def _overridden(overrides: Overrides) -> Iterator[None]:
    with ExitStack() as stack:
        for path, arguments in overrides.items():
            owner = _find(path)
            stack.enter_context(swapped(owner, "__init__", _with_arguments(owner.__init__, arguments)))
        yield


def _with_arguments(init: Any, arguments: dict[str, Any]) -> Any:
    @functools.wraps(init)
    def changed(*args: Any, **kwargs: Any) -> None:
        names = inspect.signature(init).parameters
        positional = dict(zip(names, args, strict=False))
        init(**positional | kwargs | arguments)

    return changed


def _find(path: str) -> Any:
    module, _, name = f"comfy.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)
