"""Generates a zoo entry's state dict and loads it with ComfyUI's loader, replacing only detection and fixed sizes."""

import functools
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.model_management
import comfy.quant_ops
import comfy.sd
import comfy.supported_models
import torch

from onediff_comfy.graph.swap import swapped
from onediff_comfy.runner.standins import in_memory, weights
from onediff_comfy.runner.standins.in_memory import StateDict

from .denoisers import DENOISERS
from .entries import Denoiser, Overrides, sized
from .vaes import VAES

_IN_A_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d+\.")
_NEAR_ONE = re.compile(r"(running_var|_std|std-of-means|vae_scale|alpha|norms\.\d+\.scale)$")
_WEIGHT_NORM = re.compile(r"(weight_g|weight\.original0)$")
_FIXED_FILTER = re.compile(r"(wavelets|_arange|\.filter|\.kernel|\.window|\.fb)$")


def is_available(name: str) -> bool:
    """Returns whether this version of ComfyUI has the network of the denoiser or VAE `name`."""
    if name in DENOISERS:
        return hasattr(comfy.supported_models, name)
    try:
        return all(map(weights.comfy_class, VAES[name].overrides))
    except ModuleNotFoundError:
        return False


def load_model(name: str, size: str, form: str = "", **options: Any) -> Any:
    """Loads a denoiser. ComfyUI calls this again, with loader `options`, to take it out of dynamic VRAM."""
    _require(name)
    entry = sized(DENOISERS, name, size)
    network = empty_network(name, entry, "cpu" if size == "tiny" else "meta")
    layers = _quantisable_layers(network, form) if form else []
    blanks = network.state_dict() | _outer_weights(entry)
    state = seeded_state_dict(name, size, blanks, {f"{layer}.weight" for layer in layers})
    config = in_memory.model_config(name, entry.unet_config)
    with _overridden(entry.overrides):
        metadata = weights.quantisation_metadata(form, layers) or None
        patcher = in_memory.load_denoiser(config, state, metadata=metadata, **options)
    patcher.cached_patcher_init = (load_model, (name, size, form))
    return patcher


def load_vae(name: str, size: str) -> Any:
    _require(name)
    entry = sized(VAES, name, size)
    detection_keys = {key: torch.zeros(shape) for key, shape in entry.detection_keys.items()}
    metadata = {"config": json.dumps(entry.config)} if entry.config else None
    with _overridden(entry.overrides):
        # The detection keys are enough for the loader to build the network, whose state dict lists the weights.
        with weights.eager_layers(), swapped(torch.nn.Module, "load_state_dict", lambda *args, **kwargs: ([], [])):
            empty = comfy.sd.VAE(
                dict(detection_keys), device=torch.device("cpu"), dtype=torch.float32, metadata=metadata
            )
        dtype = comfy.model_management.vae_dtype(comfy.model_management.vae_device(), empty.working_dtypes)
        state = seeded_state_dict(name, size, detection_keys | empty.first_stage_model.state_dict(), set(), entry.gain)
        state = {key: each.to(dtype) if each.is_floating_point() else each for key, each in state.items()}
        return comfy.sd.VAE(state, metadata=metadata)


def _require(name: str) -> None:
    if not is_available(name):
        raise ValueError(f"this version of ComfyUI has no {name}")


def empty_network(name: str, entry: Denoiser, device: str) -> torch.nn.Module:
    """Builds an entry's network with uninitialised weights. Some networks cannot be built on the `meta` device."""
    with _overridden(entry.overrides):
        return weights.empty_network(in_memory.model_config(name, entry.unet_config), device, _outer_weights(entry))


def _outer_weights(entry: Denoiser) -> StateDict:
    return {key: torch.zeros(shape) for key, shape in entry.outer_weights.items()}


def _quantisable_layers(network: torch.nn.Module, form: str) -> list[str]:
    """Returns the paths of the blocks' linear layers from `comfy.ops`. No other layer can be quantised."""
    if form != "int8" or weights.FORMATS[form][0] not in comfy.quant_ops.QUANT_ALGOS:
        raise ValueError(f"the zoo has no form {form!r} on this version of ComfyUI")
    return [
        path
        for path, layer in network.named_modules()
        if isinstance(layer, torch.nn.Linear) and hasattr(layer, "comfy_cast_weights") and _IN_A_BLOCK.search(path)
    ]


def seeded_state_dict(name: str, size: str, blanks: StateDict, quantised: set[str], gain: float = 1) -> StateDict:
    """Returns seeded weights in the shapes and dtypes of `blanks`. The keys in `quantised` become int8."""
    state = {}
    for key, blank in blanks.items():
        generator = in_memory.generator_for(name, size, key)
        if key in quantised:
            state[f"{key}_scale"] = torch.tensor(weights.quantisation_scale("int8", blank.shape[1]))
            state[key] = weights.quantised(_weight(key, blank, generator), "int8").cpu()
        elif _FIXED_FILTER.search(key) or not blank.is_floating_point() or not blank.numel():
            state[key] = blank
        else:
            weight = _weight(key, blank, generator).mul_(gain if blank.ndim > 1 else 1)
            state[key] = in_memory.stored_like(weight, blank)
    return state


def _weight(key: str, blank: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if key.endswith(("inv_freq", "rope.freqs")):
        return torch.logspace(0, -4, len(blank))
    if _NEAR_ONE.search(key):
        return 1 + 0.1 * torch.randn(blank.shape, generator=generator, device=generator.device)
    if _WEIGHT_NORM.search(key):  # Audio VAEs have no normalisation, so a gain of one would grow with each block.
        return 0.5 + 0.05 * torch.randn(blank.shape, generator=generator, device=generator.device)
    return weights.draw(key, tuple(blank.shape), generator)


@contextmanager
def _overridden(overrides: Overrides) -> Iterator[None]:
    with ExitStack() as stack:
        for path, arguments in overrides.items():
            owner = weights.comfy_class(path)
            stack.enter_context(swapped(owner, "__init__", _with_arguments(owner.__init__, arguments)))
        yield


def _with_arguments(init: Any, arguments: dict[str, Any]) -> Any:
    @functools.wraps(init)
    def changed(*args: Any, **kwargs: Any) -> None:
        names = inspect.signature(init).parameters
        positional = dict(zip(names, args, strict=False))
        init(**positional | kwargs | arguments)

    return changed
