"""Notices any change to a block since it was recorded: attributes, children, hooks, code, weight addresses."""

import sys
from collections.abc import Hashable, Mapping
from functools import cached_property
from itertools import chain, compress
from operator import attrgetter, itemgetter
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as torch_module

from ...graph.fallback import Reason
from .structure import Structure, attributes, structure
from .trust import HOOKS, Trust
from .watch import Contents, Watch, containers_in

_TABLES = itemgetter("_parameters", "_buffers")
_LAYOUT = attrgetter("dtype", "shape")
_WEIGHT_TYPES = (nn.Parameter, torch.Tensor)


class Guard:
    def __init__(self, block: nn.Module, trust: Trust) -> None:
        modules = dict(block.named_modules(remove_duplicate=False))
        self._modules = list(modules.values())
        self._classes = list(map(type, self._modules))
        states = [vars(module) for module in self._modules]
        helpers = [value for state in states for value in attributes(state).values() if _is_helper(value)]
        classes = list(dict.fromkeys(base for value in (*self._modules, *helpers) for base in type(value).__mro__[:-1]))
        files = dict.fromkeys([F, *(sys.modules[c.__module__] for c in classes if c.__module__ in sys.modules)])
        code: list[Mapping[str, Any]] = [vars(space) for space in (*classes, *files)]

        watched = [*states, *map(vars, helpers)]
        nested = containers_in(value for state in watched for value in attributes(state).values())
        self._state = Watch([*watched, *nested, *(state[name] for state in states for name in ("_modules", *HOOKS))])
        self._code = Watch(code)

        # Weights are watched by address. A reference would keep their memory after ComfyUI has let go of it.
        self._tables = Contents(table for state in states for table in _TABLES(state))
        entries = self._tables.now() or []
        names = [f"{path}.{name}".lstrip(".") for path, m in modules.items() for name in chain(*_TABLES(vars(m)))]
        self._types = list(map(type, entries))
        self._present = [entry is not None for entry in entries]
        self.names = list(compress(names, self._present))
        weights = list(compress(entries, self._present))
        self.devices = {weight.device for weight in weights}
        self.reason = trust.check_classes(classes) or _odd_weight(weights)
        self._addresses = None if self.reason else _addresses(weights)
        self._layouts = None if self.reason else _layouts(weights)
        self._version: Hashable = None
        self._named, self._spaces = modules, code

    @cached_property
    def structure(self) -> Structure:
        """Read this only while the guard holds."""
        return structure(self._named, self._spaces, self.names, self.weights_in_place() or [])

    def weights(self, version: Hashable = None) -> list[torch.Tensor] | None:
        """The block's weights if it is still as it was, else None.

        A weight gets another layout at its old address only by being freed and loaded again, which changes `version`.
        """
        return self.weights_if_same_state(version) if self._code.holds() else None

    def weights_if_same_state(self, version: Hashable = None) -> list[torch.Tensor] | None:
        """Like `weights`, but ignores the code, because a first call may fill its globals lazily."""
        if not self._state.holds() or list(map(type, self._modules)) != self._classes:
            return None
        weights = self.weights_in_place()
        if weights is None or self.reason or (version is not None and version == self._version):
            return weights
        if _layouts(weights) != self._layouts:
            return None
        self._version = version
        return weights

    def weights_in_place(self) -> list[torch.Tensor] | None:
        """Checks only the addresses, which is enough for a captured graph to be safe to launch."""
        entries = self._tables.now()
        if entries is None or list(map(type, entries)) != self._types:
            return None
        weights = list(compress(entries, self._present))
        return weights if self.reason or _addresses(weights) == self._addresses else None


def check_circumstances(inputs: list[torch.Tensor], weights: list[torch.Tensor], guard: Guard) -> Reason | None:
    """The reasons to fall back that depend on the call rather than on the block."""
    if not inputs or any(type(tensor) not in _WEIGHT_TYPES for tensor in inputs):
        return Reason("its inputs are not plain tensors")
    device = inputs[0].device
    if guard.devices - {device} or any(tensor.device != device for tensor in inputs):
        return _elsewhere(device)
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return Reason("a global torch hook is set")
    if torch.is_autocast_enabled(device.type):
        return Reason("autocast is on")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *weights)):
        return Reason("gradients are needed", "call it under torch.no_grad")
    return None


def check_devices(block: nn.Module, inputs: list[torch.Tensor]) -> Reason | None:
    """Stops at the first offloaded weight, so it costs an offloaded block far less than a guard would."""
    if inputs and any(weight.device != inputs[0].device for weight in block.parameters()):
        return _elsewhere(inputs[0].device)
    return None


def _elsewhere(device: torch.device) -> Reason:
    return Reason(f"its weights are not all on {device}", "free some VRAM, or leave out --lowvram")


def _addresses(weights: list[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, weights))


def _layouts(weights: list[torch.Tensor]) -> list[list[Any]]:
    return [list(map(read, weights)) for read in (torch.Tensor.stride, _LAYOUT)]


def _is_helper(value: object) -> bool:
    """An object such as an attention processor, whose own attributes and code steer the block."""
    return hasattr(value, "__dict__") and not isinstance(value, (torch.Tensor, type, FunctionType, MethodType, dict))


def _odd_weight(weights: list[torch.Tensor]) -> Reason | None:
    for weight in weights:
        if type(weight) not in _WEIGHT_TYPES or weight.layout is not torch.strided:
            return Reason(f"its weights are {type(weight).__name__} objects, not plain tensors")
    return None
