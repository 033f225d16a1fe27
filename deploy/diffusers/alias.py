"""A second object for a model, on the very same attribute dict, whose entry points are deployed.

Pipelines test a model's class, and loaders, offloaders and callers write to it. A wrapper would fail the tests and a
copy would miss the writes.
"""

import functools
from typing import Any

from torch import nn

from ..subclass import subclass
from .found import FoundModel
from .model import DeployedModel


class Alias:
    __slots__ = ()
    stock: nn.Module
    deployed: DeployedModel | FoundModel

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Makes a copy or a pickle of the alias yield the stock model."""
        return object.__new__, (type(self.stock),), self.stock.__getstate__()


def alias(model: Any, methods: tuple[str, ...], deployed: DeployedModel | FoundModel) -> Alias:
    made: Alias = object.__new__(_subclass(model.__class__, methods))
    for name, value in (("__dict__", vars(model)), ("stock", model), ("deployed", deployed)):
        object.__setattr__(made, name, value)
    return made


@functools.cache
def _subclass(kind: Any, methods: tuple[str, ...]) -> Any:
    def entry_point(name: str) -> Any:
        @functools.wraps(getattr(kind, name))
        def method(self: Alias, *args: Any, **kwargs: Any) -> Any:
            return self.deployed.run(self.stock, name, args, kwargs)

        return method

    return subclass(kind, {"__slots__": ("stock", "deployed")} | {name: entry_point(name) for name in methods}, Alias)
