"""The `transformer_options` that a block or a whole UNet sees while it is recorded."""

from typing import Any

from ...deploy.call import Call
from ...deploy.guards.tripwire import StandIn
from ...graph.fallback import Reason
from ...graph.recorder import Recorder


class WatchedOptions(dict[str, Any], StandIn):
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


class WatchedCall(Call):
    """A call whose block is shown `WatchedOptions`. Its recording holds while what the block `asked` for is absent."""

    options: dict[str, Any]
    asked: set[str]

    def assumptions(self) -> frozenset[str]:
        """The options that the block looked up and did not find."""
        return frozenset(self.asked)

    def meets(self, assumptions: Any) -> bool:
        return not any(name in self.options for name in assumptions)

    def check_what_was_read(self, recorder: Recorder | None) -> None:
        if recorder and (found := self.asked & self.options.keys()):
            recorder.fall_back(Reason(f"the block reads the option {', '.join(sorted(found))}"))


class NotedOptions(dict[str, Any]):
    """A full copy that notes what is `written` to it, and in `asked` what is looked up without having been."""

    def __init__(self, live: dict[str, Any], asked: set[str]) -> None:
        super().__init__(live)
        self.written: dict[str, Any] = {}
        self._asked = asked

    def __setitem__(self, name: str, value: Any) -> None:
        self.written[name] = value
        super().__setitem__(name, value)

    def update(self, values: Any) -> None:  # type: ignore[override]
        self.written.update(values)
        super().update(values)

    def __contains__(self, name: Any) -> bool:
        if name not in self.written:
            self._asked.add(name)
        return super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return super().__getitem__(name) if name in self else default
