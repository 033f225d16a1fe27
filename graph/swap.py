"""Temporarily replaces an attribute of another library's module, class or object."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    was_own, before = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before) if was_own else delattr(owner, name)


class Interception:
    """Calls `handler(original, ...)` in the thread that made it, and the original in any other."""

    def __init__(self, original: Callable[..., Any], handler: Callable[..., Any]) -> None:
        self.original, self._handler, self._thread = original, handler, threading.get_ident()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return self.original(*args, **kwargs)
        return self._handler(self.original, *args, **kwargs)


def intercepting(owner: object, name: str, handler: Callable[..., Any]) -> AbstractContextManager[None]:
    return swapped(owner, name, Interception(getattr(owner, name), handler))
