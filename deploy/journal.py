"""Makes sure that opaque code runs once per real call, however often its block is tried.

Only results are played back, because ComfyUI's blocks go on with what a patch returned and not with its arguments.
"""

from collections.abc import Hashable
from typing import Any

from .call import Call, OnBreak


class PatchFailed(BaseException):
    """Carries a patch's own exception past the handlers that are meant for an engine's faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Journal:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._results: list[Any] = []

    def reader(self) -> OnBreak:
        """Answers one attempt's graph breaks: from the journal as far as it goes, and then by calling the patches."""
        earlier = self._results.copy()

        def on_break(site: Hashable, arguments: Any) -> Any:
            if earlier:
                return earlier.pop(0)
            try:
                result = self._call.invoke(site, arguments)
            except Exception as error:
                raise PatchFailed(error) from None
            self._results.append(result)
            return result

        return on_break
