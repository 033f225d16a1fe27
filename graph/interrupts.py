"""Recognises code that the interpreter runs in the middle of a block without the block having called it."""

import functools
import gc
import inspect
import signal
import weakref
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any


class Interrupts:
    """Signal handlers, garbage collector callbacks, `__del__` methods and weak reference callbacks."""

    def __init__(self) -> None:
        """Lists the handlers up front, because a one-shot handler uninstalls itself."""
        handlers = [*map(signal.getsignal, signal.valid_signals()), *gc.callbacks]
        self._handlers = {_code_of(handler) for handler in handlers if callable(handler)}

    def include(self, frames: Iterable[FrameType]) -> bool:
        return any(frame.f_code in self._handlers or _is_finalizer(frame) for frame in frames)


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _is_finalizer(frame: FrameType) -> bool:
    """A weak reference's callback is recognised by its last argument, a dead reference."""
    names, varargs, _, local = inspect.getargvalues(frame)
    arguments = [*map(local.get, names), *(local[varargs] if varargs and type(local.get(varargs)) is tuple else ())]
    return frame.f_code.co_name == "__del__" or any(map(_is_dead_reference, arguments[-1:]))


def _is_dead_reference(value: Any) -> bool:
    return issubclass(type(value), weakref.ref) and weakref.ref.__call__(value) is None
