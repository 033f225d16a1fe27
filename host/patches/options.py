"""Tracks how recorded code reads and writes `transformer_options`, and reapplies the writes after a replay."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from ...deploy.call import Call
from ...deploy.guards.tripwire import Placeholder
from ...deploy.report import Report
from ...graph.fallback import Fallback
from ...graph.tree import Constant, flatten
from ...register_comfy.patches import assign
from .attention import OVERRIDE
from .slots import Patch, Site

_ABSENT = Constant("absent")


class WatchedOptions(dict[str, Any], Placeholder):
    """An options dict that logs writes in `written`, and logs on the call each read that its key does not cover."""

    def __init__(self, shown: Mapping[str, Any], covered: Collection[str], call: "CallWithOptions") -> None:
        """Starts with `shown`. A name that is neither `covered` nor written is read from the live options."""
        super().__init__(shown)
        self._covered, self._call = covered, call
        self.written: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self.written or name in self._covered:
            return super().__getitem__(name)
        self._call.asked.setdefault(name, self._call.options.get(name, _ABSENT))
        return self._call.options[name]

    def __contains__(self, name: Any) -> bool:
        if name in self.written or name in self._covered:
            return super().__contains__(name)
        return self._call.present.setdefault(name, name in self._call.options)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __setitem__(self, name: str, value: Any) -> None:
        self.written[name] = value
        super().__setitem__(name, value)

    def update(self, values: Any) -> None:  # type: ignore[override]
        self.written.update(values)
        super().update(values)

    def copy(self) -> "WatchedOptions":
        copy = WatchedOptions(dict(self.items()), self._covered, self._call)
        copy.written = self.written.copy()
        return copy


@dataclass
class Effects:
    """A call's result and the side effects of the recorded code."""

    result: Any
    written: dict[str, Any]
    """The options that the code wrote."""
    exports: list[tuple[Site, dict[str, Any]]]
    """The closure variables that converted patches assigned."""
    converted: list[str]


class CallWithOptions(Call):
    """A call whose recording is valid only while the options that it read (`asked`) keep their recorded values."""

    options: dict[str, Any]
    patches: dict[Site, Patch]
    asked: dict[str, Any]
    present: dict[str, bool]
    """The result of each `name in options` test that the code made."""

    def assumptions(self) -> Hashable:
        return tuple(self.asked), _frozen(self.asked), tuple(self.present.items())

    def meets(self, assumptions: Any) -> bool:
        if any((name in self.options) != is_there for name, is_there in assumptions[2]):
            return False
        try:
            return bool(_frozen({name: self.options.get(name, _ABSENT) for name in assumptions[0]}) == assumptions[1])
        except Fallback:
            return False

    def describe(self, outcome: Effects, report: Report) -> None:
        report.converted.update(outcome.converted)

    def finish(self, outcome: Effects) -> Any:
        self.options.update(outcome.written)
        for site, values in outcome.exports:
            assign(self.patches[site].function, values)
        return outcome.result


def _frozen(options: dict[str, Any]) -> Hashable:
    frozen = []
    for name, value in options.items():
        try:
            outline, tensors = flatten(Constant(value) if name == OVERRIDE else value)
        except Fallback:
            outline, tensors = None, [value]
        if tensors:
            raise Fallback(f"the block reads the option {name}")
        frozen.append(outline)
    return tuple(frozen)
