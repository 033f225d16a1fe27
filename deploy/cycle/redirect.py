"""Lets untrusted code run on the real modules, while the layers that it calls still replay.

Such code may hold the modules themselves or keep state on them, so a proxy will not do. For the length of one call,
each layer gets the attribute through which torch redirects `layer(...)` to a compiled version.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from ...graph.swap import swapped
from ..context import Context
from ..model.compiled import COMPILED, is_compiled, is_under_compile

REDIRECT = "_compiled_call_impl"


class Redirector:
    """Temporarily routes the calls of a module's blocks to deployable blocks, which it keeps between calls."""

    def __init__(self, context: Context, deploy: Callable[[nn.Module, Context, str], Any], *, with_parts: bool) -> None:
        """`deploy` builds a layer's deployable block, which must return stock's memory layout.

        With `with_parts`, the modules that `Policy.is_part` accepts are redirected as well as blocks.
        """
        self._context, self._deploy, self._with_parts = context, deploy, with_parts
        self._deployed: dict[str, Any] = {}

    @contextmanager
    def replaying_under(self, module: nn.Module, prefix: str) -> Iterator[None]:
        """Redirects the blocks under `module`, or a network that is itself the only block."""
        is_the_block = not self._with_parts and not prefix and self._context.policy.is_block("", module)
        with ExitStack() as stack:
            for path, layer in [("", module)] if is_the_block else self._outermost(module, prefix):
                if vars(layer).get(REDIRECT) is None:
                    self._context.report.found.update([] if prefix else [path])
                    if path not in self._deployed or self._deployed[path].module is not layer:
                        self._deployed[path] = self._deploy(layer, self._context, path)
                    stack.enter_context(redirected(layer, partial(_call, self._deployed[path])))
            with self._context.copies.untrusted_scope():
                yield

    def _outermost(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module._modules.items():
            if is_compiled(child):
                self._context.report.fall_back(COMPILED, prefix + name)
            elif child is not None and child._modules:  # A single operation gains nothing from a graph.
                policy = self._context.policy
                if policy.is_block(prefix + name, child) or (self._with_parts and policy.is_part(child)):
                    yield prefix + name, child
                else:
                    yield from self._outermost(child, f"{prefix}{name}.")


def redirected(layer: nn.Module, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Returns a context in which `layer(...)` calls `function`, except in other threads and under torch.compile."""
    return swapped(layer, REDIRECT, partial(_in_one_thread, threading.get_ident(), layer, function))


def _in_one_thread(thread: int, layer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_ours = not is_under_compile() and threading.get_ident() == thread
    return (function if is_ours else layer._call_impl)(*args, **kwargs)


def _call(deployed: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = vars(deployed.module)
    installed = state.pop(REDIRECT)
    try:
        return deployed.forward(*args, **kwargs)
    finally:
        state[REDIRECT] = installed
