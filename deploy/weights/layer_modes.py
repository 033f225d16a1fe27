"""Decides for each layer of a block whether a program reads its weights or calls the layer.

- A layer is read if its weights are plain tensors on the device, and only its class's trusted code would run.
- A GGUF layer is converted: its forward is recorded, and one operation produces each weight from the layer.
- Any other trusted layer is called as one operation, so its weights may be quantised, streamed or patched on each
  call. While it only reads weights that stay in place, the engine may capture it.
- A layer with untrusted code, in its class, a hook or a weight function, is a graph break. So is a larger part of the
  block, such as an attention whose forward a pack has replaced.

`breaks/intercept.py` turns these decisions into operations and graph breaks while the block's own code runs.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...engines.derived import Placement
from ...graph.fallback import Reason, Untrusted
from ...graph.tree import PLAIN
from ...register_comfy import gguf
from ..context import Context
from ..guards.guard import Guard
from ..guards.structure import intern
from ..guards.trust import added_code
from ..report import Report
from .addresses import PLAIN_TENSORS


class LayerMode(IntEnum):
    """How a program runs a layer. If several modes apply, the highest wins. The last two are graph breaks."""

    READ = 0
    CONVERTED = 1
    CALLED = 2
    CALLED_UNCAPTURED = 3
    """A called layer with trusted hooks or weight functions. They may keep state, so it is never captured."""
    UNTRUSTED = 4
    """A layer whose class or loader is untrusted. Like any layer, it is assumed not to keep or mutate its input."""
    HOOKED = 5
    """A module with untrusted hooks, or an untrusted one with children. That code may keep and mutate its input."""


class LayerModes:
    """The mode of each layer in one block.

    `by_path` holds the layers that are not read. They divide into `called`, which includes `converted`, and `breaks`.
    """

    def __init__(self, block: nn.Module, context: Context, device: torch.device | None = None) -> None:
        self._context, self._device, self._version = context, device, context.version
        self._kind, self._passed = type(block), len(context.forced_called_layers)
        self.read_modules: dict[str, nn.Module] = {}
        """The block and those of its descendants that are read, by path."""
        self.by_path: dict[str, nn.Module] = {}
        self.modes: dict[str, LayerMode] = {}
        self._is_untrusted: Any = cache(lambda kind: context.policy.trust.check_classes(kind.__mro__) is not None)
        self._classify("", block)
        self.called = {path: layer for path, layer in self.by_path.items() if self.modes[path] < LayerMode.UNTRUSTED}
        self.converted = {path: layer for path, layer in self.called.items() if self.modes[path] is LayerMode.CONVERTED}
        self.breaks = {path: layer for path, layer in self.by_path.items() if path not in self.called}
        self._added = list(map(self._mode_of_added_code, self.by_path.values()))
        self._settings = [each for path, layer in self.breaks.items() for each in self._settings_in(path, layer)]
        self._guard: Guard | None = None
        # A called layer's weight shapes decide which kernels follow it. A graph break's result is checked on each call.
        # Each mix of GGUF types gets a recording, and with it a check against the pack's own code.
        shapes = [(each.shape, gguf.format_of(each)) for layer in self.called.values() for each in layer.parameters()]
        settings = [(path, name, value) for _, name, value, path in self._settings]
        self.structure = intern((*self.modes.items(), *shapes, *settings))

    def _classify(self, path: str, module: nn.Module) -> None:
        mode = self._mode(path, module) if self._context.policy.calls_layers else LayerMode.READ
        if mode is LayerMode.CONVERTED or (mode and path):
            self.by_path[path], self.modes[path] = module, mode
            return
        self.read_modules[path] = module
        for name, child in module._modules.items():
            if child is not None:
                self._classify(f"{path}.{name}".lstrip("."), child)

    def _mode(self, path: str, module: nn.Module) -> LayerMode:
        policy, added = self._context.policy, self._mode_of_added_code(module)
        if module._modules:
            return LayerMode.HOOKED if added is LayerMode.HOOKED or self._is_untrusted(type(module)) else LayerMode.READ
        is_forced = (self._kind, path) in self._context.forced_called_layers
        mode = max(self._mode_of_weights(module), added, LayerMode.CALLED if is_forced else LayerMode.READ)
        return (
            max(mode, LayerMode.UNTRUSTED)
            if mode and any(map(policy.trust.owner, policy.loader_code(module)))
            else mode
        )

    def _mode_of_weights(self, layer: nn.Module) -> LayerMode:
        if gguf.refusal(layer):
            return LayerMode.UNTRUSTED
        if gguf.is_packed(layer):
            return LayerMode.UNTRUSTED if self._is_untrusted(type(layer)) else LayerMode.CONVERTED
        params = {name: each for name, each in (layer._parameters | layer._buffers).items() if each is not None}
        if any(self._is_untrusted(type(each)) for each in (layer, *params.values()) if type(each) not in PLAIN_TENSORS):
            return LayerMode.UNTRUSTED
        weights = [self._context.source.in_use((layer, name), each) for name, each in params.items()]
        is_readable = all(map(self._is_resident, weights)) and not self._context.policy.is_quantized(layer)
        return LayerMode.READ if is_readable else LayerMode.CALLED

    def _mode_of_added_code(self, layer: nn.Module) -> LayerMode:
        policy = self._context.policy
        if not (added := [*added_code(layer), *policy.functions_of(layer)]):
            return LayerMode.READ
        return LayerMode.HOOKED if any(map(policy.trust.owner, added)) else LayerMode.CALLED_UNCAPTURED

    def _is_resident(self, weight: Tensor) -> bool:
        return type(weight) in PLAIN_TENSORS and weight.device == self._device

    def _settings_in(self, path: str, module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any, str]]:
        """Yields the plain attributes that trusted constructors set, such as `eps`, which recorded code may read.

        A pack's own attributes are left out, because they may change with every call.
        """
        for name, part in module.named_modules(prefix=path):
            constructors = [vars(kind).get("__init__") for kind in type(part).__mro__ if kind is not nn.Module]
            codes = [getattr(each, "__code__", None) for each in constructors]
            trusted = [code for code in codes if code and not self._context.policy.trust.owner_of_code(code)]
            known = {each for code in trusted for each in code.co_names} - self._context.policy.loader_state
            state = vars(part)
            yield from ((state, k, v, name) for k, v in state.items() if k in known and _is_constant(v))

    def are_current(self) -> bool:
        """Returns whether the modes still apply. Any load may make a layer readable. `Guard` covers the read ones."""
        if self._version != self._context.version:
            self._version = self._context.version
            self._is_untrusted.cache_clear()
            if list(map(self._mode, self.by_path, self.by_path.values())) != list(self.modes.values()):
                return False
        return (
            self._passed == len(self._context.forced_called_layers)
            and list(map(self._mode_of_added_code, self.by_path.values())) == self._added
            and all(state.get(name) is value for state, name, value, _ in self._settings)
        )

    def call_from_now_on(self, path: str) -> None:
        """Makes a read layer a called layer in every block of this class, from the next `bind` on."""
        self._context.forced_called_layers.add((self._kind, path))

    @contextmanager
    def pinned(self) -> Iterator[Placement | None]:
        with ExitStack() as stack:
            yield None if LayerMode.CALLED_UNCAPTURED in self.modes.values() else self._placement(stack)

    def _placement(self, stack: ExitStack) -> Placement | None:
        tensors: list[Tensor] = []
        for layer in self.called.values():
            if (read := self._context.source.pin(layer, stack)) is None:
                return None
            tensors += [part for tensor in read if tensor is not None for part in plain_parts(tensor)]
        if not all(map(self._is_resident, tensors)):
            return None
        if not (self._guard and self._guard.holds()):
            self._guard = Guard(self.called, self._context.policy)
        kind = self._guard.structure, tuple([(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors])
        return Placement(kind, (self._guard, *map(Tensor.data_ptr, tensors)))

    def describe(self, block: str, report: Report) -> None:
        if self.converted:
            report.converted.add("GGUF layers")
        if len(self.by_path) > len(self.converted) and block not in report.called:
            report.called[block] = [path for path in self.by_path if path not in self.converted]
            for layer in self.breaks.values():
                report.ran_as_python(type(layer).__name__, self._pack_of(layer))

    def attributed(self, reason: Reason) -> Reason:
        """Returns `reason`, reworded to name the pack that replaced a part of the block if it has no summary."""
        part = next((each for each in self.breaks.values() if each._modules), None)
        if part is None or reason.summary or isinstance(reason, Untrusted):
            return reason
        pack = self._pack_of(part)
        return Untrusted(f"a {type(part).__name__} runs code from {pack}, and {reason.cause}", pack=pack)

    def _pack_of(self, layer: nn.Module) -> str | None:
        policy = self._context.policy
        code = [*added_code(layer), *policy.functions_of(layer), *policy.loader_code(layer)]
        in_class = policy.trust.check_classes(type(layer).__mro__)
        return next(filter(None, map(policy.trust.owner, code)), None) or getattr(in_class, "pack", None)


def _is_constant(value: Any) -> bool:
    return type(value) in PLAIN or (type(value) is tuple and all(map(_is_constant, value)))


def plain_parts(tensor: Any) -> list[Tensor]:
    """Returns the plain tensors inside a quantised one. A GGUF tensor with LoRAs stays whole: those need an upload."""
    if gguf.format_of(tensor) and not gguf.patches_of(tensor):
        return [Tensor.as_subclass(tensor, Tensor)]
    if type(tensor) in PLAIN_TENSORS or not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
