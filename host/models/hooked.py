"""Creates a hooked alias of a network, whose entry points call us. Later nodes may treat it like the original.

The two share one `__dict__`, so an edit of either shows in both. The hook is in the class, so a copy stays hooked,
and each call runs the object that it was called on, with that object's current class and children.

Because the dict is shared, a pack that saves or wraps a method can leave ours on the original network. So a method
that was read from a hooked network goes through us only while its reader's node runs and the method is not replaced.
"""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Collection
from types import MethodType
from typing import Any, NamedTuple

from torch import nn

from ...deploy.model.compiled import is_under_compile
from ...deploy.subclass import subclass

_originals: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[nn.Module], weakref.ref[type]]]
_originals = weakref.WeakKeyDictionary()
"""Maps a hooked object to its original network and its hooked class. Both are weak, since either may reach the key."""


class Hook(NamedTuple):
    """Redirects each call of a method in `names` to `run(network, name, method, *args, **kwargs)`."""

    names: Collection[str]
    run: Callable[..., Any]


def hooked(network: nn.Module, hook: Hook) -> nn.Module:
    network = _unhooked(network)
    members: dict[str, Any] = {name: _EntryPoint(type(network), name, hook.run) for name in hook.names}
    return _alias(network, subclass(type(network), {**members, "__deepcopy__": property(_deep_copier)}))


def is_hooked(network: Any) -> bool:
    """Returns whether `network` is a hooked network or a copy of one."""
    return any(isinstance(member, _EntryPoint) for kind in type(network).__mro__ for member in vars(kind).values())


def _alias(network: nn.Module, kind: Any) -> nn.Module:
    made = object.__new__(kind)
    object.__setattr__(made, "__dict__", vars(network))
    _originals[made] = weakref.ref(network), weakref.ref(kind)
    return made


def _unhooked(network: nn.Module) -> nn.Module:
    if network not in _originals:
        return network
    original, kind = (weak() for weak in _originals[network])
    is_alias = isinstance(original, nn.Module) and type(network) is kind and vars(network) is vars(original)
    return original if is_alias else network  # type: ignore[return-value]


def _deep_copier(network: nn.Module) -> Callable[[dict[int, Any]], nn.Module]:
    """Returns a `__deepcopy__` that copies the original too, so methods bound to it see edits of the hooked copy."""
    if (original := _unhooked(network)) is network:
        raise AttributeError("__deepcopy__")
    return lambda memo: _alias(copy.deepcopy(original, memo), type(network))


def _executing() -> Any:
    from comfy_execution.utils import get_executing_context

    return get_executing_context()


def _stock_function(kind: type, name: str) -> Any:
    """Returns the class's function, unwrapping any hook that an earlier node of ours installed."""
    function = getattr(kind, name)
    return getattr(function, "_hooked_function", function)


class _Method:
    """A bound entry point of a hooked network. It exposes the attributes of the stock method that it wraps."""

    def __init__(self, run: Callable[..., Any], network: nn.Module, name: str, stock: Any) -> None:
        self.__wrapped__, self._call = stock, functools.partial(run, network, name, stock)
        self._state, self._name = vars(network), name
        self._override, self._context = self._state.get(name), _executing()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        context = _executing() or self._context  # A thread that the node has started has none.
        is_current = context is self._context and self._state.get(self._name) is self._override
        return (self._call if is_current and not is_under_compile() else self.__wrapped__)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def _stock_method(method: Any) -> Any:
    return method.__wrapped__ if isinstance(method, _Method) else method


class _EntryPoint:
    """Intercepts one method. As a data descriptor, it also intercepts a method that was replaced on the instance."""

    def __init__(self, kind: type, name: str, run: Callable[..., Any]) -> None:
        def function(instance: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_under_compile() or name in vars(instance) or not is_hooked(instance):
                return _stock_function(kind, name)(instance, *args, **kwargs)
            return self._bound(instance, None)(*args, **kwargs)

        functools.update_wrapper(function, _stock_function(kind, name))
        vars(function)["_hooked_function"] = _stock_function(kind, name)
        self._function, self._kind, self._name, self._run = function, kind, name, run

    def __get__(self, instance: nn.Module | None, owner: type) -> Any:
        if instance is None:
            return self._function
        override = _stock_method(vars(instance).get(self._name))
        if is_under_compile():
            return override or MethodType(self._function, instance)
        is_super = inspect.getattr_static(type(instance), self._name) is not self
        return MethodType(self._function, instance) if is_super else self._bound(instance, override)

    def __set__(self, instance: nn.Module, value: Any) -> None:
        value = _stock_method(value)
        if isinstance(value, MethodType) and value.__self__ is instance:
            value = MethodType(getattr(value.__func__, "_hooked_function", value.__func__), _unhooked(instance))
        vars(instance)[self._name] = value

    def __delete__(self, instance: nn.Module) -> None:
        del vars(instance)[self._name]

    def _bound(self, instance: nn.Module, override: Any) -> _Method:
        network = _unhooked(instance)
        if override is None:
            function = _stock_function(self._kind if network is instance else type(network), self._name)
            override = MethodType(function, network)
        return _Method(self._run, network, self._name, override)
