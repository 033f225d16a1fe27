"""A command's output, both as lines of text and as JSON data."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class CommandOutput:
    lines: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    ok: bool = True

    def add(self, key: str, value: Any, *lines: str) -> None:
        self.data[key] = value
        self.lines += lines
