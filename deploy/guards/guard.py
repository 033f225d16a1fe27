"""Notices any change to a block since it was recorded: attributes, children, hooks, code, weight addresses."""

import sys
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from itertools import chain, compress
from operator import attrgetter, itemgetter
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as torch_module

from .structure import Structure, attributes, structure
from .trust import Stranger, source_of
from .watch import Contents, Watch, containers_in

_TABLES = itemgetter("_parameters", "_buffers")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LAYOUT = attrgetter("dtype", "shape")
_WEIGHT_TYPES = (nn.Parameter, torch.Tensor)
_ELSEWHERE = "its weights are not all on {} (free some VRAM, or leave out --lowvram)"


class Guard:
    def __init__(self, block: nn.Module, stranger: Stranger) -> None:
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
        self._state = Watch([*watched, *nested, *(state[name] for state in states for name in ("_modules", *_HOOKS))])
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
        self.objection = _replaced_code(modules, classes, stranger) or _odd_weight(weights)
        self._addresses = None if self.objection else _addresses(weights)
        self._layouts = None if self.objection else _layouts(weights)
        self._version: Hashable = None
        self._named, self._spaces = modules, code

    @cached_property
    def structure(self) -> Structure:
        """Ask while the block is still as it was."""
        return structure(self._named, self._spaces, self.names, self.weights_in_place() or [])

    def weights(self, version: Hashable = None) -> list[torch.Tensor] | None:
        """The block's weights if it is still as it was, else None.

        A weight gets another layout at its old address only by being freed and loaded again, which changes `version`.
        """
        return self.weights_if_same_state(version) if self._code.holds() else None

    def weights_if_same_state(self, version: Hashable = None) -> list[torch.Tensor] | None:
        """Leaves out the code, whose globals a first call may fill lazily."""
        if not self._state.holds() or list(map(type, self._modules)) != self._classes:
            return None
        weights = self.weights_in_place()
        if weights is None or self.objection or (version is not None and version == self._version):
            return weights
        if _layouts(weights) != self._layouts:
            return None
        self._version = version
        return weights

    def weights_in_place(self) -> list[torch.Tensor] | None:
        """The least that must hold for a captured graph to be safe to launch."""
        entries = self._tables.now()
        if entries is None or list(map(type, entries)) != self._types:
            return None
        weights = list(compress(entries, self._present))
        return weights if self.objection or _addresses(weights) == self._addresses else None


def ambient_objection(inputs: list[torch.Tensor], weights: list[torch.Tensor], guard: Guard) -> str | None:
    """What speaks against a replay in the circumstances of the call, whatever the block is."""
    if not inputs or any(type(tensor) not in _WEIGHT_TYPES for tensor in inputs):
        return "its inputs are not plain tensors"
    device = inputs[0].device
    if guard.devices - {device} or any(tensor.device != device for tensor in inputs):
        return _ELSEWHERE.format(device)
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a global torch hook is set"
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *weights)):
        return "gradients are needed (call it under torch.no_grad)"
    return None


def offloaded(block: nn.Module, inputs: list[torch.Tensor]) -> str | None:
    """Stops at the first such weight, so it costs an offloaded block far less than a guard would."""
    if inputs and any(weight.device != inputs[0].device for weight in block.parameters()):
        return _ELSEWHERE.format(inputs[0].device)
    return None


def has_own_forward(module: nn.Module) -> bool:
    """Whether calling `module` runs anything but its class's `forward`.

    ComfyUI undoes an object patch by storing the original bound method on the instance, which does not count.
    """
    state = vars(module)
    forward = state.get("forward")
    restored = (
        isinstance(forward, MethodType) and forward.__self__ is module and forward.__func__ is type(module).forward
    )
    return (forward is not None and not restored) or any(state[hooks] for hooks in _HOOKS)


def hooked(modules: Iterable[nn.Module]) -> str | None:
    for module in filter(has_own_forward, modules):
        return f"a {type(module).__name__} has a torch hook or a replaced forward"
    return None


def _addresses(weights: list[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, weights))


def _layouts(weights: list[torch.Tensor]) -> list[list[Any]]:
    return [list(map(read, weights)) for read in (torch.Tensor.stride, _LAYOUT)]


def _is_helper(value: object) -> bool:
    """An object such as an attention processor, whose own attributes and code steer the block."""
    return hasattr(value, "__dict__") and not isinstance(value, (torch.Tensor, type, FunctionType, MethodType, dict))


def _replaced_code(modules: dict[str, nn.Module], classes: list[type], stranger: Stranger) -> str | None:
    if objection := hooked(modules.values()):
        return objection
    for kind in classes:
        if kind is nn.Module:  # transformers adds a helper to it. The recorder still refuses any such code that runs.
            continue
        for member in vars(kind).values():
            if isinstance(member, FunctionType) and (owner := stranger(source_of(member) or "")):
                return f"{kind.__name__} runs code from {owner}"
    return None


def _odd_weight(weights: list[torch.Tensor]) -> str | None:
    for weight in weights:
        if type(weight) not in _WEIGHT_TYPES or weight.layout is not torch.strided:
            return f"its weights are {type(weight).__name__} objects, not plain tensors"
    return None
