"""Makes sure that opaque code runs once per real call, however often its block is tried."""

from collections.abc import Hashable
from typing import Any

import torch

from ..graph.tree import Unrecordable, flatten
from .call import Call, OnCut


class PatchFailed(BaseException):
    """Carries a patch's own exception past the handlers that are meant for an engine's faults."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Journal:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._entries: list[tuple[Any, Any]] = []

    def reader(self) -> OnCut:
        """Answers one attempt's cuts: from the journal as far as it goes, and then by calling the patches."""
        earlier = iter(self._entries.copy())

        def on_cut(site: Hashable, arguments: Any) -> Any:
            if entry := next(earlier, None):
                _repeat_edits(entry[0], arguments)
                return entry[1]
            try:
                result = self._call.invoke(site, arguments)
            except Exception as error:
                raise PatchFailed(error) from None
            self._entries.append((arguments, result))
            return result

        return on_cut


def _repeat_edits(seen: Any, fresh: Any) -> None:
    """The patch may have edited its arguments in place, and the block may go on to read them."""
    try:
        pairs = zip(flatten(seen)[1], flatten(fresh)[1], strict=False)
    except Unrecordable:
        return
    for old, new in pairs:
        if old is not new and old.shape == new.shape and not torch.equal(old, new):
            new.copy_(old)
