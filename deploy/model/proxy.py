"""Builds a proxy: a shallow copy of a model in which the blocks are swapped for deployable blocks.

The model's own forward runs on this proxy, and the model is never changed. A proxy is built for every call, so it
cannot miss a layer that somebody has added or replaced.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ..context import Context
from ..cycle.block import DeployableBlock, block_redirector
from ..layout import stock_arguments
from .compiled import COMPILED, is_compiled

Module = TypeVar("Module", bound=nn.Module)


class Kind(Enum):
    """How a proxy treats a submodule."""

    BLOCK = auto()
    """A module that runs as a deployable block."""
    CONTAINER = auto()
    """A module that runs its own forward, on children that may be swapped."""
    OTHER = auto()
    """A module that runs its own forward on its original children."""


Classify = Callable[[str, nn.Module], Kind]
Wrap = Callable[[str, DeployableBlock], Callable[..., Any]]


def proxy_of(module: Module, forward: Callable[..., Any]) -> Module:
    """Returns a shallow copy of `module` that calls `forward`. The hooks stay with `module`."""
    return shallow(
        module, forward=forward, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict(), _original=module
    )


def original(module: Module) -> Module:
    """Returns the module of which `module` is a proxy, or else `module` itself."""
    return vars(module).get("_original", module)


def shallow(module: Module, **changes: Any) -> Module:
    proxy = object.__new__(type(module))
    vars(proxy).update(vars(module), **changes)
    return proxy


class Deployment:
    """The deployable blocks of one model on one engine. It holds no reference to the model's root."""

    def __init__(self, context: Context, classify: Classify) -> None:
        self.context, self.classify = context, classify
        self._blocks: dict[str, DeployableBlock] = {}
        self._redirector = block_redirector(context, with_parts=False)

    def redirecting(self, root: nn.Module) -> AbstractContextManager[None]:
        """Returns a context in which the blocks of `root` replay, for code that runs the model and not a proxy."""
        return self._redirector.replaying_under(root, "")

    def proxy(self, root: Module, wrap: Wrap = lambda path, block: block.forward, prefix: str = "") -> Module:
        """Builds the proxy of `root`. `wrap` returns the callable that replaces each block's forward."""
        children: dict[str, nn.Module | None] = dict(root._modules)
        for name, child in root._modules.items():
            path = prefix + name
            if child is None:
                continue
            kind = self.classify(path, child)
            if is_compiled(child):
                self.context.report.fall_back(COMPILED, path)
            if kind is Kind.BLOCK:
                children[name] = proxy_of(child, wrap(path, self.block(path, child)))
            elif kind is Kind.CONTAINER and self._is_trusted(path, child):
                children[name] = self.proxy(child, wrap, path + ".")
            elif kind is Kind.CONTAINER and self.context.policy.channels_last:
                children[name] = proxy_of(child, partial(self._call_container, child, path + "."))
            elif self.context.policy.channels_last:
                children[name] = proxy_of(child, partial(self._call_other, child))
        proxy = shallow(root, _modules=children)
        vars(proxy).pop("forward", None)
        return proxy

    def _call_container(self, module: nn.Module, prefix: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._redirector.replaying_under(module, prefix):
            return _call_in_stock_layout(module, *args, **kwargs)

    def _call_other(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self.context.copies.untrusted_scope():
            return _call_in_stock_layout(module, *args, **kwargs)

    def _is_trusted(self, path: str, module: nn.Module) -> bool:
        if reason := self.context.policy.trust.check_container(module):
            self.context.report.fall_back(reason, path)
        return reason is None

    def block(self, path: str, module: nn.Module) -> DeployableBlock:
        block = self._blocks.get(path)
        if block is None or block.module is not module:
            block = self._blocks[path] = DeployableBlock(module, self.context, path)
        return block


def _call_in_stock_layout(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = stock_arguments(args, kwargs)
    return module(*args, **kwargs)
