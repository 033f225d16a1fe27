"""Finds what other packs have done to a model's modules in place. A second copy of the model would lack it."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from ..patches.slots import trust

_SAMPLE = 8


class Blueprint:
    """A model as it was made: its layers with their classes and settings, and the first few values of each weight."""

    def __init__(self, root: nn.Module) -> None:
        self._layers, self._samples = _layers(root), _samples(root, ())

    def fits(self, root: nn.Module, patched: Container[str]) -> bool:
        """`patched` names the weights that ComfyUI itself has replaced for now."""
        layers = _layers(root)
        if layers.keys() != self._layers.keys() or any(map(_runs_foreign_code, root.modules())):
            return False
        for path, (kind, settings) in self._layers.items():
            if layers[path][0] != kind or not layers[path][1].items() >= settings.items():
                return False
        samples = _samples(root, patched)
        return all(_alike(samples[name], self._samples[name]) for name in samples.keys() & self._samples.keys())


def _layers(root: nn.Module) -> dict[str, tuple[str, dict[str, Any]]]:
    """The root is left out, since ComfyUI keeps its books there."""
    return {
        path: (type(module).__qualname__, {name: v for name, v in vars(module).items() if _is_setting(name, v)})
        for path, module in root.named_modules(remove_duplicate=False)
        if path
    }


def _is_setting(name: str, value: Any) -> bool:
    parts = value if type(value) in (tuple, list) else (value,)
    plain = bool(parts) and all(type(part) in (bool, int, float, str) for part in parts)
    return plain and "comfy" not in name and not name.startswith("_") and name not in ("seed_key", "training")


def _runs_foreign_code(module: nn.Module) -> bool:
    methods = [value for name, value in vars(module).items() if callable(getattr(type(module), name, None))]
    return bool(trust().check_hooks([module])) or any(map(trust().owner, methods))


def _samples(root: nn.Module, patched: Container[str]) -> dict[str, Tensor]:
    return {
        name: weight.detach()[(0,) * (weight.ndim - 1)][:_SAMPLE].to("cpu", copy=True)
        for name, weight in root.named_parameters()
        if name not in patched and type(weight) is nn.Parameter and weight.ndim and weight.numel()
    }


def _alike(found: Tensor, wanted: Tensor) -> bool:
    """A dynamic model keeps its weights in the file's dtype."""
    return found.shape == wanted.shape and torch.allclose(
        found.to(wanted.dtype).float(), wanted.float(), rtol=1e-3, atol=1e-6, equal_nan=True
    )
