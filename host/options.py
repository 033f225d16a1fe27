"""The `transformer_options` that a block sees while it is recorded."""

from typing import Any


class WatchedOptions(dict[str, Any]):
    """Holds only what the recording's key covers. Looking up anything else works, but is noted in `asked`."""

    def __init__(self, covered: dict[str, Any], live: dict[str, Any], asked: set[str]) -> None:
        super().__init__(covered)
        self._live, self._asked = live, asked

    def __missing__(self, name: str) -> Any:
        self._asked.add(name)
        return self._live[name]

    def __contains__(self, name: object) -> bool:
        try:
            self[name]  # type: ignore[index]
        except KeyError:
            return False
        return True

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default
