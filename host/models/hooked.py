"""A second object for a network, whose entry points come to us. Later nodes may do to it what they do to the first.

The two have one attribute dict, so an edit of either shows in both. The hook is in the class, so a copy stays hooked,
and each call runs the object that it was made on, with whatever class and children that has by then.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from torch import nn

from ...deploy.compiled import is_under_compile
from ...deploy.subclass import subclass

_originals: weakref.WeakKeyDictionary[nn.Module, tuple[nn.Module, type]] = weakref.WeakKeyDictionary()
"""For each hooked object, the network that it stands for and the class that it was given."""


def hooked(network: nn.Module, names: Iterable[str], run: Callable[..., Any]) -> nn.Module:
    """A call of a method becomes `run(network, name, method, *args, **kwargs)`. `run` must not hold the network."""
    network = _unhooked(network)
    kind = subclass(type(network), {name: _EntryPoint(type(network), name, run) for name in names})
    made = object.__new__(kind)
    object.__setattr__(made, "__dict__", vars(network))
    _originals[made] = network, kind
    return made


def is_hooked(network: Any) -> bool:
    return isinstance(network, nn.Module) and network in _originals


def _unhooked(network: nn.Module) -> nn.Module:
    original, kind = _originals.get(network, (network, None))
    return original if type(network) is kind and vars(network) is vars(original) else network


def _own_function(kind: type, name: str) -> Any:
    """Without the hook of an earlier node of ours."""
    function = getattr(kind, name)
    return getattr(function, "_hooked_function", function)


class _EntryPoint:
    """A method that also comes before an instance's own attribute of that name, which it then runs in its place."""

    def __init__(self, kind: type, name: str, run: Callable[..., Any]) -> None:
        def method(instance: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_under_compile():
                return _own_function(kind, name)(instance, *args, **kwargs)
            network = _unhooked(instance)
            function = _own_function(kind if network is instance else type(network), name)
            return run(network, name, MethodType(function, network), *args, **kwargs)

        functools.update_wrapper(method, _own_function(kind, name))
        vars(method)["_hooked_function"] = _own_function(kind, name)
        self._method, self._name, self._run = method, name, run

    def __get__(self, instance: nn.Module | None, owner: type) -> Any:
        if instance is None:
            return self._method
        if self._name in vars(instance) and inspect.getattr_static(type(instance), self._name) is self:
            return functools.partial(self._run, _unhooked(instance), self._name, vars(instance)[self._name])
        return MethodType(self._method, instance)

    def __set__(self, instance: nn.Module, value: Any) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: nn.Module) -> None:
        del vars(instance)[self._name]
