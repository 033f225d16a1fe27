"""Lets untrusted code run on the real modules, while the layers that it calls still replay.

Such code may hold the modules themselves or keep state on them, so a proxy will not do. For the length of one call,
each layer gets the attribute through which torch redirects `layer(...)` to a compiled version.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from .context import Context

REDIRECT = "_compiled_call_impl"


class Layers:
    def __init__(self, context: Context, deploy: Callable[[nn.Module, Context, str], Any]) -> None:
        """`deploy` makes the deployable module for a layer. It must give results in stock's layout."""
        self._context, self._deploy = context, deploy
        self._deployed: dict[str, Any] = {}

    @contextmanager
    def replaying_under(self, module: nn.Module, prefix: str) -> Iterator[None]:
        redirected = []
        for path, layer in self._outermost(module, prefix):
            if vars(layer).get(REDIRECT) is None:
                if path not in self._deployed or self._deployed[path].module is not layer:
                    self._deployed[path] = self._deploy(layer, self._context, path)
                vars(layer)[REDIRECT] = partial(_call, self._deployed[path])
                redirected.append(layer)
        try:
            yield
        finally:
            for layer in redirected:
                del vars(layer)[REDIRECT]

    def _outermost(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module._modules.items():
            if child is not None and child._modules:  # A single operation gains nothing from a graph.
                if self._context.policy.is_layer(prefix + name, child):
                    yield prefix + name, child
                else:
                    yield from self._outermost(child, f"{prefix}{name}.")


def _call(deployed: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = vars(deployed.module)
    redirect = state.pop(REDIRECT)
    try:
        return deployed.forward(*args, **kwargs)
    finally:
        state[REDIRECT] = redirect
