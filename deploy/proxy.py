"""A light copy of a model in which blocks are swapped for deployable modules.

The model's own forward still conducts, and the model itself is never changed. A proxy is built for every call, so it
cannot miss a layer that somebody has added or replaced.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from torch import nn

from .block import DeployableBlock
from .context import Context
from .guards.guard import has_own_forward
from .guards.trust import source_of
from .layout import stock_arguments

Module = TypeVar("Module", bound=nn.Module)


class Kind(Enum):
    BLOCK = auto()
    """Runs as a deployable module."""
    CONTAINER = auto()
    """Runs as it is, on children that may be swapped."""
    OTHER = auto()
    """Runs as it is, with its own children."""


Classify = Callable[[str, nn.Module], Kind]
Wrap = Callable[[str, DeployableBlock], Callable[..., Any]]


def proxy_of(module: Module, forward: Callable[..., Any]) -> Module:
    """An object of the same class, on the same weights, that calls `forward`. The hooks stay with `module`."""
    return shallow(
        module, forward=forward, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict(), _original=module
    )


def original(module: Module) -> Module:
    """What `module` stands in for, or itself."""
    return vars(module).get("_original", module)


def shallow(module: Module, **changes: Any) -> Module:
    proxy = object.__new__(type(module))
    vars(proxy).update(vars(module), **changes)
    return proxy


class Deployment:
    """The deployable blocks of one model on one engine. It holds no reference to the model's root."""

    def __init__(self, context: Context, cast: Classify) -> None:
        self.context, self._classify = context, cast
        self._blocks: dict[str, DeployableBlock] = {}
        # Joined graphs and their blocks refer to each other, which would keep the weights until the next collection.
        weakref.finalize(self, context.full_graphs.clear).atexit = False

    def proxy(self, root: Module, wrap: Wrap = lambda path, block: block.forward, prefix: str = "") -> Module:
        """`wrap` may put something between the conductor and a block."""
        children: dict[str, nn.Module | None] = dict(root._modules)
        for name, child in root._modules.items():
            path = prefix + name
            if child is None:
                continue
            role = self._classify(path, child)
            if role is Kind.BLOCK:
                children[name] = proxy_of(child, wrap(path, self.block(path, child)))
            elif role is Kind.CONTAINER and self._may_conduct(path, child):
                children[name] = self.proxy(child, wrap, path + ".")
            elif self.context.policy.channels_last:
                children[name] = proxy_of(child, partial(_call_in_stock_layout, child))
        proxy = shallow(root, _modules=children)
        vars(proxy).pop("forward", None)
        return proxy

    def _may_conduct(self, path: str, module: nn.Module) -> bool:
        if has_own_forward(module):
            reason = f"a {type(module).__name__} has a torch hook or a replaced forward"
        elif owner := self.context.policy.stranger(source_of(type(module).forward) or ""):
            reason = f"{type(module).__name__} runs code from {owner}"
        else:
            return True
        self.context.report.fall_back(reason, path)
        return False

    def block(self, path: str, module: nn.Module) -> DeployableBlock:
        block = self._blocks.get(path)
        if block is None or block.module is not module:
            block = self._blocks[path] = DeployableBlock(module, self.context, path)
        return block


def _call_in_stock_layout(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = stock_arguments(args, kwargs)
    return module(*args, **kwargs)
