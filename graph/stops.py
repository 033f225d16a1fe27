"""The ways in which a recorded call is stopped, so that it can start again."""

from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType

from .bindings import Bindings
from .fallback import Reason

must_wait: ContextVar[Callable[[], bool]] = ContextVar("must_wait", default=lambda: False)
"""Tells whether a stop has to be put off, because the running code is in a critical section."""


class CriticalSection:
    """Host code that an exception would leave half done. This base class has none."""

    functions: frozenset[str] = frozenset()
    """The names of the functions whose calls are reported to `on_call`."""

    def on_call(self, frame: FrameType) -> None:
        pass

    def is_active(self, frames: list[FrameType]) -> bool:
        """`frames` are the running ones, from the innermost out to the block."""
        return False


class Stopped(BaseException):
    """Ends a recorded call before it has done anything that a fresh start would repeat. It passes error handlers."""

    def __init__(self, reason: Reason, bindings: Bindings) -> None:
        """The reason holds for as long as the `bindings` do."""
        self.reason, self.bindings = reason, bindings


class WritesToInput(BaseException):
    """Stops a recorded call before it writes to the input at this position. It passes the handlers for errors."""

    def __init__(self, position: int) -> None:
        self.position = position
