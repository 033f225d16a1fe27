"""Decides whether untrusted code is running inside a block, from the Python frames on the stack.

The tripwire asks as each Python function starts, and the recorder at each torch operation.
"""

import functools
import gc
import inspect
import signal
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

from .bindings import Bindings
from .fallback import Untrusted

OwnerOf = Callable[[FrameType], str | None]
"""Returns the pack or the file of a frame's code if that is untrusted, and otherwise None."""


class Callers:
    """Inspects stack frames for untrusted code, and collects the globals that their code refers to."""

    def __init__(self, owner_of: OwnerOf) -> None:
        self.bindings = Bindings()
        """The globals that the inspected code refers to."""
        self._owner_of, self._interrupts = owner_of, Interrupts()
        self._trusted: set[int] = set()

    def untrusted(self, frames: Sequence[FrameType], allowed: Collection[str | None] = ()) -> Untrusted | None:
        """Returns the reason to fall back if a frame's code is untrusted and its owner is not `allowed`."""
        owner = None
        for frame in frames:
            if id(code := frame.f_code) not in self._trusted:
                self.bindings.add_code(code, frame.f_globals)  # It keeps the code alive, and so its id unique.
                if (found := self._owner_of(frame)) is None:
                    self._trusted.add(id(code))
                elif found not in allowed:
                    owner = owner or found
        return Untrusted(f"code from {owner} runs inside the block", pack=owner) if owner else None

    def is_interrupt(self, frames: Sequence[FrameType]) -> bool:
        """Returns whether the frames include a signal handler or a finalizer, which is no part of the block."""
        return self._interrupts.include(frames)


def frames_below(frame: FrameType | None, is_entry: Callable[[FrameType], bool]) -> list[FrameType]:
    """Returns `frame` and its callers, innermost first, up to but without the entry frame."""
    frames = []
    while frame is not None and not is_entry(frame):
        frames.append(frame)
        frame = frame.f_back
    return frames


class Interrupts:
    """Recognises signal handlers, garbage collector callbacks, `__del__` methods and weak reference callbacks."""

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
    """Returns whether the frame is a `__del__`, or a weakref callback, whose last argument is a dead reference."""
    names, varargs, _, local = inspect.getargvalues(frame)
    arguments = [*map(local.get, names), *(local[varargs] if varargs and type(local.get(varargs)) is tuple else ())]
    return frame.f_code.co_name == "__del__" or any(map(_is_dead_reference, arguments[-1:]))


def _is_dead_reference(value: Any) -> bool:
    return issubclass(type(value), weakref.ref) and weakref.ref.__call__(value) is None
