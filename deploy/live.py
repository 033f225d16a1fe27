"""Decides for each layer of a block whether a program reads its weights or calls it. One that it calls is *live*.

- A layer is read if its weights are plain tensors on the device, and only its class's trusted code would run.
- A GGUF layer is converted: its forward is recorded, and one operation produces each weight from the layer.
- Any other trusted layer is one operation of the program, so its weights may be quantised, streamed or patched on each
  call. While it only reads weights that stay in place, the engine may capture it.
- A layer with untrusted code, in its class, a hook or a weight function, is a graph break.
"""

import sys
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from enum import IntEnum
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..engines.derived import Placement
from ..graph.fallback import Fallback, Reason, Untrusted
from ..graph.recorder import Recorder
from ..graph.sizes import Size
from ..graph.tape import call_layer
from ..graph.tree import PLAIN, Constant, flatten
from ..register_comfy import gguf
from ..register_comfy.sources import is_vouched_for
from .call import OnBreak
from .context import Context
from .guards.guard import Guard
from .guards.structure import intern
from .guards.trust import Trust, added_code
from .guards.weights import PLAIN_TENSORS
from .layers import redirected
from .layout import stock_arguments
from .report import Report


class Way(IntEnum):
    READ = 0
    CONVERTED = 1
    CALLED = 2
    CALLED_BY_HAND = 3
    """Trusted code was added to it. That may keep state, so it is never captured."""
    FOREIGN = 4
    """Its class or its loader is untrusted. Like any layer, it is taken neither to keep nor to edit its input."""
    HOOKED = 5
    """Untrusted code was added to it, which may do both."""


class LayerSite(NamedTuple):
    """The graph break at which a layer is called."""

    path: str


class LiveLayers:
    def __init__(self, block: nn.Module, context: Context, device: torch.device | None = None) -> None:
        self._context, self._device, self._version = context, device, context.version
        self.others: dict[str, nn.Module] = {}
        """The block and those of its descendants that are read, by path."""
        self.by_path: dict[str, nn.Module] = {}
        self.ways: dict[str, Way] = {}
        self._is_foreign: Any = cache(lambda kind: context.policy.trust.check_classes(kind.__mro__) is not None)
        self._sort("", block)
        self.called = {path: layer for path, layer in self.by_path.items() if self.ways[path] < Way.FOREIGN}
        self.converted = {path: layer for path, layer in self.called.items() if self.ways[path] is Way.CONVERTED}
        self._parts = [part for layer in self.by_path.values() for part in layer.modules()]
        self._added = list(map(self._way_of_added_code, self._parts))
        self._guard: Guard | None = None
        # A called layer's widths decide which kernels follow it. A graph break's result is checked on each call.
        # Each mix of GGUF types gets a recording, and with it a check against the pack's own code.
        shapes = [(each.shape, gguf.format_of(each)) for layer in self.called.values() for each in layer.parameters()]
        self.structure = intern((*self.ways.items(), *shapes))

    def _sort(self, path: str, module: nn.Module) -> None:
        policy = self._context.policy
        is_layer = policy.calls_layers and (not module._modules or policy.goes_round_layers(module))
        way = self._way(module) if is_layer else Way.READ
        if (not module._modules) if way is Way.CONVERTED else (way and path):
            self.by_path[path], self.ways[path] = module, way
            return
        self.others[path] = module
        for name, child in module._modules.items():
            if child is not None:
                self._sort(f"{path}.{name}".lstrip("."), child)

    def _way(self, layer: nn.Module) -> Way:
        policy, parts = self._context.policy, list(layer.modules())
        way = max(*map(self._way_of_weights, parts), *map(self._way_of_added_code, parts))
        loader_code = (function for part in parts for function in policy.loader_code(part))
        return max(way, Way.FOREIGN) if way and any(map(policy.trust.owner, loader_code)) else way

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

    def are_current(self) -> bool:
        """The guard covers the layers that are read. A live one may become readable with each load."""
        if self._version != self._context.version:
            self._version = self._context.version
            if list(map(self._way, self.by_path.values())) != list(self.ways.values()):
                return False
        return list(map(self._way_of_added_code, self._parts)) == self._added

    @contextmanager
    def pinned(self) -> Iterator[Placement | None]:
        with ExitStack() as stack:
            yield None if Way.CALLED_BY_HAND in self.ways.values() else self._placement(stack)

    def _placement(self, stack: ExitStack) -> Placement | None:
        layers = {f"{at}.{name}": part for at, layer in self.called.items() for name, part in layer.named_modules()}
        tensors: list[Tensor] = []
        for layer in layers.values():
            if (read := self._context.source.pin(layer, stack)) is None:
                return None
            tensors += [part for tensor in read if tensor is not None for part in plain_parts(tensor)]
        if not all(map(self._is_at_hand, tensors)):
            return None
        if not (self._guard and self._guard.holds()):
            self._guard = Guard(layers, self._context.policy)
        kind = self._guard.structure, tuple([(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors])
        return Placement(kind, (self._guard, *map(Tensor.data_ptr, tensors)))

    @contextmanager
    def intercepted(self, on_break: OnBreak, recorder: Recorder | None) -> Iterator[OnBreak]:
        """Around the block's own code. Yields the function to which that code must report its graph breaks."""
        with ExitStack() as stack, ExitStack() as conversions:

            def convert() -> None:
                for layer in self.converted.values() if recorder else ():
                    conversions.enter_context(gguf.producing(layer, partial(_record_weight, recorder)))

            def unconverted(site: Hashable, arguments: Any) -> Any:
                """A patch, and the guard that is checked after it, must find the layers as they were."""
                conversions.close()
                try:
                    return on_break(site, arguments)
                finally:
                    convert()

            for path, layer in self.by_path.items():
                if path not in self.called:
                    stack.enter_context(redirected(layer, partial(self._break, unconverted, recorder, path)))
                elif recorder and path not in self.converted:
                    stack.enter_context(redirected(layer, partial(self._record, recorder, layer)))
            convert()
            yield unconverted

    def describe(self, block: str, report: Report) -> None:
        if self.converted:
            report.converted.add("GGUF layers")
        if len(self.by_path) > len(self.converted) and block not in report.called:
            report.called[block] = [path for path in self.by_path if path not in self.converted]
            for path in self.by_path.keys() - self.called.keys():
                layer, policy = self.by_path[path], self._context.policy
                added = [*added_code(layer), *policy.functions_of(layer)]
                code = [*added, type(layer).forward, *policy.loader_code(layer)]
                report.ran_as_python(type(layer).__name__, next(filter(None, map(policy.trust.owner, code)), None))

    def _break(self, on_break: OnBreak, recorder: Recorder | None, path: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            flatten((args, kwargs))
        except Fallback:  # It may be passed a stand-in, so the tripwire has to stop it.
            return self.by_path[path]._call_impl(*args, **kwargs)
        with recorder.lending() if recorder and self.only_reads(LayerSite(path)) else nullcontext():
            return on_break(LayerSite(path), (args, kwargs))

    def invoke(self, site: LayerSite, arguments: Any) -> Any:
        args, kwargs = stock_arguments(*arguments)
        layer = self.by_path[site.path]
        if gguf.refusal(layer) or not gguf.is_packed(layer):
            return layer._call_impl(*args, **kwargs)
        with gguf.producing(layer, self._context.engine.kernel_for(gguf.produce_weight)):
            return layer._call_impl(*args, **kwargs)

    def only_reads(self, site: Any) -> bool:
        return isinstance(site, LayerSite) and self.ways[site.path] is Way.FOREIGN

    def _record(self, recorder: Recorder, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not all(isinstance(each, Tensor) or type(each) in (*PLAIN, Size) for each in (*args, *kwargs.values())):
            recorder.fall_back(Reason(f"a {type(layer).__name__} is passed more than tensors and numbers"))
            return layer._call_impl(*args, **kwargs)
        (form, tensors), callers = flatten((args, kwargs), int), _Callers(recorder, self._context.policy.trust)
        return recorder.call_as_one_operation(call_layer, layer, Constant(form), *tensors, mode=callers)[0]


def _record_weight(recorder: Any, layer: nn.Module, request: Constant) -> list[Tensor]:
    gguf.add_bindings(layer, recorder.bindings)
    return recorder.call_as_one_operation(gguf.produce_weight, layer, request)


def plain_parts(tensor: Any) -> list[Tensor]:
    """The plain tensors that make up a quantised one. A GGUF tensor with LoRAs has none: those are uploaded."""
    if gguf.format_of(tensor) and not gguf.patches_of(tensor):
        return [Tensor.as_subclass(tensor, Tensor)]
    if type(tensor) in PLAIN_TENSORS or not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


class _Callers(TorchFunctionMode):
    """Looks at the code that a layer runs, such as ComfyUI's casting functions, which a capture would skip."""

    def __init__(self, recorder: Recorder, trust: Trust) -> None:
        super().__init__()
        self._recorder, self._trust = recorder, trust

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame: FrameType | None = sys._getframe(1)
        owner, frames = None, []
        while frame and frame.f_code is not call_layer.__code__:
            frames.append(frame)
            space = frame.f_globals
            if str(space.get("__name__")).partition(".")[0] not in sys.stdlib_module_names:
                self._recorder.bindings.add_code(frame.f_code, space)
                if not (owner or is_vouched_for(frame.f_code)):
                    owner = self._trust.untrusted(space.get("__file__") or frame.f_code.co_filename)
            frame = frame.f_back
        if owner and not self._recorder.interrupts.include(frames):
            self._recorder.fall_back(Untrusted(f"code from {owner} runs inside the block", pack=owner))
        return function(*args, **(kwargs or {}))
