"""Turns a block's calls of layers that are not read, and of library kernels, into operations and graph breaks.

The interceptions are installed only while the block's own code runs. Patches, layers and guards see the originals.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graph.fallback import Reason
from ...graph.recorder import Recorder
from ...graph.sizes import Size
from ...graph.swap import intercepting
from ...graph.tape import call_layer
from ...graph.tree import PLAIN, Constant, Leaf, flatten
from ...register_comfy import gguf, kitchen
from ..call import Call, OnBreak
from ..context import Context
from ..cycle.redirect import redirected
from ..layout import stock_arguments
from ..weights.layer_modes import LayerMode, LayerModes

Function = Callable[..., Any]
PartsUnder = Callable[[nn.Module, str], AbstractContextManager[None]]
"""Takes a submodule and its path, and redirects the modules inside it so that they replay when untrusted code calls."""

BIND_AGAIN = Reason("one of its layers is passed to another")
"""Asks for a retry: the layer that was passed is a called layer from now on, so the next attempt can succeed."""


class LayerSite(NamedTuple):
    """The graph break at which a layer is called, or is passed to one of the host's `layer_functions`."""

    path: str
    function: Function | None = None


class Interceptor:
    """Routes one block call's layer calls by their `LayerMode`, and runs the Python at its graph breaks."""

    def __init__(self, call: Call, layers: LayerModes, context: Context, parts_under: PartsUnder) -> None:
        self._call, self._layers, self._context, self._parts_under = call, layers, context, parts_under

    @contextmanager
    def installed(self, on_break: OnBreak, recorder: Recorder | None) -> Iterator[OnBreak]:
        """Installs the interceptions around the block's own code. Yields the callback for that code's graph breaks."""
        with _Pass(self._call, self._layers, self._context, on_break, recorder) as active:
            yield active.on_break

    def only_reads(self, site: Any) -> bool:
        """Returns whether the graph break is an unhooked layer, which neither keeps nor mutates its input."""
        return isinstance(site, LayerSite) and self._layers.modes[site.path] is LayerMode.UNTRUSTED

    def invoke(self, site: Any, arguments: Any) -> Any:
        """Calls the untrusted code at a graph break."""
        if not isinstance(site, LayerSite):
            return self._call.invoke(site, arguments)
        resolve, layer = self._call.resolve, self._layers.by_path[site.path]
        args, kwargs = stock_arguments(*arguments)
        args, kwargs = tuple(map(resolve, args)), {name: resolve(each) for name, each in kwargs.items()}
        around: AbstractContextManager[None] = nullcontext()
        if layer._modules:
            around = self._parts_under(layer, site.path)
        elif not gguf.refusal(layer) and gguf.is_packed(layer):
            around = gguf.producing(layer, self._context.engine.kernel_for(gguf.produce_weight))
        with around:
            return (site.function or layer._call_impl)(*args, **kwargs)


class _Pass:
    """The interceptions for one pass through the block's own code."""

    def __init__(
        self, call: Call, layers: LayerModes, context: Context, on_break: OnBreak, recorder: Recorder | None
    ) -> None:
        self._call, self._layers, self._policy, self._on_break = call, layers, context.policy, on_break
        self._recorder: Any = recorder
        self._stack = ExitStack()

    def __enter__(self) -> "_Pass":
        layers, install, recorder = self._layers, self._stack.enter_context, self._recorder
        for path, layer in layers.by_path.items():
            if path in layers.breaks:
                install(redirected(layer, partial(self._break, LayerSite(path))))
            elif recorder and path in layers.converted:
                install(gguf.producing(layer, self._record_weight))
            elif recorder:
                install(redirected(layer, partial(self._record, layer, None)))
            for part in list(layer.modules())[1:] if recorder else ():
                install(redirected(part, partial(self._refuse, part)))
        for owner, name in self._policy.layer_functions() if layers.by_path else ():
            if not self._policy.trust.owner(getattr(owner, name)):
                install(intercepting(owner, name, self._call_layer_function))
        for owner, name in kitchen.functions() if recorder else ():
            install(intercepting(owner, name, partial(kitchen.record, recorder.as_operation)))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @contextmanager
    def _removed(self) -> Iterator[None]:
        self._stack.close()
        try:
            yield
        finally:
            with self._recorder.paused() if self._recorder else nullcontext():
                self.__enter__()

    def on_break(self, site: Hashable, arguments: Any) -> Any:
        with self._removed():
            return self._on_break(site, arguments)

    def _call_layer_function(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Intercepts a host function that is passed layers, and may use their weights without calling them."""
        layers, given = self._layers, [*args, *kwargs.values()]
        paths = [path for path, layer in layers.by_path.items() if any(layer is each for each in given)]
        path = max(paths, key=layers.modes.__getitem__, default=None)
        if path in layers.breaks:
            return self._break(LayerSite(path, function), *args, **kwargs)
        if self._recorder and args and path is not None and path not in layers.converted:
            return self._record(args[0], function, *args[1:], **kwargs)
        return function(*args, **kwargs)

    def _break(self, site: LayerSite, /, *args: Any, **kwargs: Any) -> Any:
        symbol_for, mode = self._call.symbol_for, self._layers.modes[site.path]
        if not all(symbol_for(each) or _is_immutable(each) for each in (*args, *kwargs.values())):
            with self._removed():  # A replay would lose an edit of that argument, so the tripwire has to stop this.
                return (site.function or self._layers.by_path[site.path]._call_impl)(*args, **kwargs)
        passed = tuple([symbol_for(each) or each for each in args]), {k: symbol_for(v) or v for k, v in kwargs.items()}
        with self._recorder.read_only_break() if self._recorder and mode is LayerMode.UNTRUSTED else nullcontext():
            return self.on_break(site, passed)

    def _refuse(self, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Falls back when the block calls a module inside a graph break, because no guard covers that module."""
        self._recorder.fall_back(Reason(f"the block itself calls a {type(part).__name__} inside that"))
        return part._call_impl(*args, **kwargs)

    def _record(self, layer: nn.Module, function: Function | None, /, *args: Any, **kwargs: Any) -> Any:
        recorder, given = self._recorder, [layer, *args, *kwargs.values()]
        read = [path for path, module in self._layers.read_modules.items() if any(module is each for each in given)]
        leaves = [path for path in read if path and not self._layers.read_modules[path]._modules]
        with self._removed():
            if read != leaves or not all(isinstance(v, (Tensor, nn.Module)) or _is_plain(v) for v in given):
                recorder.fall_back(Reason(f"a {type(layer).__name__} is passed more than tensors and numbers"))
            elif leaves:
                for path in leaves:
                    self._layers.call_from_now_on(path)
                recorder.fall_back(BIND_AGAIN)
            else:
                passed = tuple(map(_as_leaf, args)), {name: _as_leaf(each) for name, each in kwargs.items()}
                form, inputs = flatten((*passed, Constant(function)) if function else passed, Size.specialize)
                return recorder.call_as_one_operation(call_layer, layer, Constant(form), *inputs, is_layer=True)[0]
            return function(layer, *args, **kwargs) if function else layer._call_impl(*args, **kwargs)

    def _record_weight(self, layer: nn.Module, request: Constant) -> list[Tensor]:
        gguf.add_bindings(layer, self._recorder.bindings)
        return self._recorder.call_as_one_operation(gguf.produce_weight, layer, request)


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN or type(value) is Size


def _is_immutable(value: Any) -> bool:
    """Returns whether a replay can follow `value`. Tensors count, because the journal tracks writes into them."""
    if type(value) in (tuple, torch.Size):
        return all(map(_is_immutable, value))
    return _is_plain(value) or isinstance(value, (Tensor, Enum))


def _as_leaf(value: Any) -> Any:
    return Leaf(value) if isinstance(value, nn.Module) else value
