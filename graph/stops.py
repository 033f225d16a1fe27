"""The ways in which a recorded call is stopped, so that it can start again."""

from .bindings import Bindings
from .fallback import Reason


class Stopped(BaseException):
    """Ends a recorded call before it has done anything that a fresh start would repeat. It passes error handlers."""

    def __init__(self, reason: Reason, bindings: Bindings) -> None:
        """The reason holds for as long as the `bindings` do."""
        self.reason, self.bindings = reason, bindings


class WritesToInput(BaseException):
    """Stops a recorded call before it writes to the input at this position. It passes the handlers for errors."""

    def __init__(self, position: int) -> None:
        self.position = position
