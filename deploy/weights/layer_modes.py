"""Decides for each layer of a block whether a program reads its weights or calls it. One that it calls is *live*.

- A layer is read if its weights are plain tensors on the device, and only its class's trusted code would run.
- A GGUF layer is converted: its forward is recorded, and one operation produces each weight from the layer.
- Any other trusted layer is one operation of the program, so its weights may be quantised, streamed or patched on each
  call. While it only reads weights that stay in place, the engine may capture it.
- A layer with untrusted code, in its class, a hook or a weight function, is a graph break. So is a larger part of the
  block, such as an attention whose forward a pack has replaced.

`intercept.py` turns these decisions into operations and graph breaks while the block's own code runs.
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


class Way(IntEnum):
    READ = 0
    CONVERTED = 1
    CALLED = 2
    CALLED_BY_HAND = 3
    """Trusted code was added to it. That may keep state, so it is never captured."""
    FOREIGN = 4
    """Its class or its loader is untrusted. Like any layer, it is taken neither to keep nor to edit its input."""
    HOOKED = 5
    """Untrusted code was added to it, or replaces a module with children. That code may keep and edit its input."""


class LiveLayers:
    def __init__(self, block: nn.Module, context: Context, device: torch.device | None = None) -> None:
        self._context, self._device, self._version = context, device, context.version
        self._kind, self._passed = type(block), len(context.passed_layers)
        self.others: dict[str, nn.Module] = {}
        """The block and those of its descendants that are read, by path."""
        self.by_path: dict[str, nn.Module] = {}
        self.ways: dict[str, Way] = {}
        self._is_foreign: Any = cache(lambda kind: context.policy.trust.check_classes(kind.__mro__) is not None)
        self._sort("", block)
        self.called = {path: layer for path, layer in self.by_path.items() if self.ways[path] < Way.FOREIGN}
        self.converted = {path: layer for path, layer in self.called.items() if self.ways[path] is Way.CONVERTED}
        self.breaks = {path: layer for path, layer in self.by_path.items() if path not in self.called}
        self._added = list(map(self._way_of_added_code, self.by_path.values()))
        self._settings = [each for path, layer in self.breaks.items() for each in self._settings_in(path, layer)]
        self._guard: Guard | None = None
        # A called layer's widths decide which kernels follow it. A graph break's result is checked on each call.
        # Each mix of GGUF types gets a recording, and with it a check against the pack's own code.
        shapes = [(each.shape, gguf.format_of(each)) for layer in self.called.values() for each in layer.parameters()]
        settings = [(path, name, value) for _, name, value, path in self._settings]
        self.structure = intern((*self.ways.items(), *shapes, *settings))

    def _sort(self, path: str, module: nn.Module) -> None:
        way = self._way(path, module) if self._context.policy.calls_layers else Way.READ
        if way is Way.CONVERTED or (way and path):
            self.by_path[path], self.ways[path] = module, way
            return
        self.others[path] = module
        for name, child in module._modules.items():
            if child is not None:
                self._sort(f"{path}.{name}".lstrip("."), child)

    def _way(self, path: str, module: nn.Module) -> Way:
        policy, added = self._context.policy, self._way_of_added_code(module)
        if module._modules:
            return Way.HOOKED if added is Way.HOOKED or self._is_foreign(type(module)) else Way.READ
        is_passed = (self._kind, path) in self._context.passed_layers
        way = max(self._way_of_weights(module), added, Way.CALLED if is_passed else Way.READ)
        return max(way, Way.FOREIGN) if way and any(map(policy.trust.owner, policy.loader_code(module))) else way

    def _way_of_weights(self, layer: nn.Module) -> Way:
        if gguf.refusal(layer):
            return Way.FOREIGN
        if gguf.is_packed(layer):
            return Way.FOREIGN if self._is_foreign(type(layer)) else Way.CONVERTED
        own = {name: each for name, each in (layer._parameters | layer._buffers).items() if each is not None}
        if any(self._is_foreign(type(each)) for each in (layer, *own.values()) if type(each) not in PLAIN_TENSORS):
            return Way.FOREIGN
        weights = [self._context.source.in_use((layer, name), each) for name, each in own.items()]
        is_readable = all(map(self._is_at_hand, weights)) and not self._context.policy.is_quantized(layer)
        return Way.READ if is_readable else Way.CALLED

    def _way_of_added_code(self, layer: nn.Module) -> Way:
        policy = self._context.policy
        if not (added := [*added_code(layer), *policy.functions_of(layer)]):
            return Way.READ
        return Way.HOOKED if any(map(policy.trust.owner, added)) else Way.CALLED_BY_HAND

    def _is_at_hand(self, weight: Tensor) -> bool:
        return type(weight) in PLAIN_TENSORS and weight.device == self._device

    def _settings_in(self, path: str, module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any, str]]:
        """The plain attributes that trusted constructors set, such as `eps`, which the recorded code may have read.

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
        """The guard covers the layers that are read. A live one may become readable with each load."""
        if self._version != self._context.version:
            self._version = self._context.version
            self._is_foreign.cache_clear()
            if list(map(self._way, self.by_path, self.by_path.values())) != list(self.ways.values()):
                return False
        return (
            self._passed == len(self._context.passed_layers)
            and list(map(self._way_of_added_code, self.by_path.values())) == self._added
            and all(state.get(name) is value for state, name, value, _ in self._settings)
        )

    def call_from_now_on(self, path: str) -> None:
        """Makes a read layer a called one in every block of this class, from its next binding on."""
        self._context.passed_layers.add((self._kind, path))

    @contextmanager
    def pinned(self) -> Iterator[Placement | None]:
        with ExitStack() as stack:
            yield None if Way.CALLED_BY_HAND in self.ways.values() else self._placement(stack)

    def _placement(self, stack: ExitStack) -> Placement | None:
        tensors: list[Tensor] = []
        for layer in self.called.values():
            if (read := self._context.source.pin(layer, stack)) is None:
                return None
            tensors += [part for tensor in read if tensor is not None for part in plain_parts(tensor)]
        if not all(map(self._is_at_hand, tensors)):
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
        """Names the pack in a reason that gives the user no cause, if that pack has replaced a part of the block."""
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
    """The plain tensors that make up a quantised one. A GGUF tensor with LoRAs has none: those are uploaded."""
    if gguf.format_of(tensor) and not gguf.patches_of(tensor):
        return [Tensor.as_subclass(tensor, Tensor)]
    if type(tensor) in PLAIN_TENSORS or not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
