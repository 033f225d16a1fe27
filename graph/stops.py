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

must_defer_stop: ContextVar[Callable[[], bool]] = ContextVar("must_defer_stop", default=lambda: False)
"""A callback that returns whether a stop must be deferred, because the running code is in a critical section."""


class CriticalSection:
    """Recognises host code that an exception would leave half done. This base class is never active."""

    functions: frozenset[str] = frozenset()
    """The names of the functions whose calls are reported to `on_call`."""

    def on_call(self, frame: FrameType) -> None:
        pass

    def is_active(self, frames: list[FrameType]) -> bool:
        """Returns whether the section is running. `frames` go from the innermost one out to the block."""
        return False


class Stopped(BaseException):
    """Aborts a recorded call before it has any side effect that a restart would repeat."""

    def __init__(self, reason: Reason, bindings: Bindings) -> None:
        """`reason` stays valid for as long as `bindings` are current."""
        self.reason, self.bindings = reason, bindings


class WritesToInput(BaseException):
    """Aborts a recorded call before it writes to the input at `position`."""

    def __init__(self, position: int) -> None:
        self.position = position


class PatchFailed(BaseException):
    """Carries a patch's own exception past the handlers that are meant for an engine's faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error
