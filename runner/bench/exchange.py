"""Passes one side's result from its process to the parent through a folder, as JSON plus one .npy file per array."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

import numpy

from ..errors import RunnerError
from .side import Side
from .timing import Timing

_RESULT = "result.json"


def save(result: Side | RunnerError, folder: Path) -> None:
    numbers = itertools.count()

    def encode(value: frozenset[str] | numpy.ndarray) -> Any:
        if isinstance(value, frozenset):
            return sorted(value)
        numpy.save(folder / (name := f"{next(numbers)}.npy"), value)
        return name

    data = dataclasses.asdict(result) if isinstance(result, Side) else {"error": str(result)}
    (folder / _RESULT).write_text(json.dumps(data, default=encode))


def load(folder: Path) -> Side | None:
    """Returns the saved result, or None if nothing was saved. Raises a saved error."""
    if not (folder / _RESULT).exists():
        return None
    data = json.loads((folder / _RESULT).read_text())
    if "error" in data:
        raise RunnerError(data["error"])

    def timing(fields: dict[str, Any]) -> Timing:
        fields["latents"] = [numpy.load(folder / name) for name in fields["latents"]]
        fields["picture"] = fields["picture"] and numpy.load(folder / fields["picture"])
        fields["replayed"] = frozenset(fields["replayed"])
        return Timing(**fields)

    return Side(data["facts"], data["checkpoint"], list(map(timing, data["timings"])), timing(data["transformer"]))
