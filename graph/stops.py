"""The exceptions that carry control flow. Each has to unwind frames that are not ours, such as a block's `forward`.

- `Stopped` and `WritesToInput`, defined here, end a recorded call so that it can start again.
- `PatchFailed`, defined here, carries a patch's own exception out of a replay.
- `Fallback` (`fallback.py`) tells the nearest caller that has stock code to run it, and to report why.
- `Diverged` (`sizes.py`) ends a replay whose recording does not fit the call, so that the next one is tried.

The first three derive from `BaseException`, so that no `except Exception` in ComfyUI or a pack swallows them.
Within the CUDA engine, `Unfit` is how a kernel declines its arguments, and never leaves the call that launched it.
"""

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


class PatchFailed(BaseException):
    """Carries a patch's own exception past the handlers that are meant for an engine's faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error
