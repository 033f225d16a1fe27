"""Notices any change to a block since it was recorded: attributes, children, hooks, code and weight addresses.

The checks run before every replay, so they are comparisons of whole lists and dicts, which Python does in C.
"""

import sys
from collections.abc import Mapping
from itertools import chain, compress
from operator import attrgetter, itemgetter
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .structure import Structure, attributes
from .trust import Stranger, source_of

_TABLES = itemgetter("_parameters", "_buffers")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LAYOUT = attrgetter("dtype", "shape")
_WEIGHT_TYPES = (nn.Parameter, torch.Tensor)


class Guard:
    def __init__(self, block: nn.Module, stranger: Stranger) -> None:
        modules = dict(block.named_modules(remove_duplicate=False))
        self._modules = list(modules.values())
        self._classes = list(map(type, self._modules))
        self._states = [vars(module) for module in self._modules]
        helpers = [value for state in self._states for value in attributes(state).values() if _is_helper(value)]
        classes = list(dict.fromkeys(base for value in (*self._modules, *helpers) for base in type(value).__mro__[:-1]))
        files = dict.fromkeys([F, *(sys.modules[c.__module__] for c in classes if c.__module__ in sys.modules)])
        code: list[Mapping[str, Any]] = [vars(space) for space in (*classes, *files)]

        self._live = [*self._states, *map(vars, helpers)]
        self._saved = list(map(_copy_state, self._live))
        self._code, self._saved_code = code, list(map(dict, code))

        entries = self._entries()
        names = [f"{path}.{name}".lstrip(".") for path, m in modules.items() for name in chain(*_TABLES(vars(m)))]
        self._types = list(map(type, entries))
        self._present = [entry is not None for entry in entries]
        self.names = list(compress(names, self._present))
        weights = list(compress(entries, self._present))
        self.devices = {weight.device for weight in weights}
        self.objection = _replaced_code(modules, classes, stranger) or _odd_weight(weights)
        self._addresses = None if self.objection else _addresses(weights)
        self.structure = None if self.objection else Structure(modules, code, self.names, weights)

    def weights(self) -> list[torch.Tensor] | None:
        """The block's weights if it is still as it was, else None."""
        return self.weights_if_same_state() if _same(self._code, self._saved_code) else None

    def weights_if_same_state(self) -> list[torch.Tensor] | None:
        """Leaves out the code, whose globals a first call may fill lazily."""
        if not _same(self._live, self._saved) or list(map(type, self._modules)) != self._classes:
            return None
        entries = self._entries()
        if list(map(type, entries)) != self._types:
            return None
        weights = list(compress(entries, self._present))
        return weights if self.objection or _addresses(weights) == self._addresses else None

    def _entries(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, chain.from_iterable(map(_TABLES, self._states)))))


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


def _same(live: list[Any], saved: list[Any]) -> bool:
    try:
        return live == saved
    except (RuntimeError, ValueError):  # A tensor or an array was replaced, and `==` gave no single answer.
        return False


def _addresses(weights: list[torch.Tensor]) -> list[list[Any]]:
    return [list(map(read, weights)) for read in (torch.Tensor.data_ptr, torch.Tensor.stride, _LAYOUT)]


def _is_helper(value: object) -> bool:
    """An object such as an attention processor, whose own attributes and code steer the block."""
    return hasattr(value, "__dict__") and not isinstance(value, (torch.Tensor, type, FunctionType, MethodType, dict))


def _copy_state(state: dict[str, Any]) -> dict[str, Any]:
    watched = (*attributes(state), *(name for name in ("_modules", *_HOOKS) if name in state))
    return {**state, **{name: _copy(state[name]) for name in watched}}


def _copy(value: Any) -> Any:
    if type(value) is list:
        return [_copy(item) for item in value]
    return dict(value) if isinstance(value, dict) else set(value) if type(value) is set else value


def _replaced_code(modules: dict[str, nn.Module], classes: list[type], stranger: Stranger) -> str | None:
    for module in modules.values():
        if has_own_forward(module):
            return f"a {type(module).__name__} has a torch hook or a replaced forward"
    for kind in classes:
        for member in vars(kind).values():
            if isinstance(member, FunctionType) and (owner := stranger(source_of(member) or "")):
                return f"{kind.__name__} runs code from {owner}"
    return None


def _odd_weight(weights: list[torch.Tensor]) -> str | None:
    for weight in weights:
        if type(weight) not in _WEIGHT_TYPES or weight.layout is not torch.strided:
            return f"its weights are {type(weight).__name__} objects, not plain tensors"
    return None
