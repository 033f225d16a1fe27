"""Compares the two sides of `onediff-comfy bench`, as JSON data and as a Markdown table."""

import math
from collections.abc import Iterator
from typing import Any

from .. import standins
from .queues import SHORT_DAY, WARM
from .side import Side, shrink_for

_MAX_ERROR = 0.2
"""The largest relative error that counts as agreement. On stand-ins, rounding error stays far below it."""


def summary(stock: Side, ours: Side) -> dict[str, Any]:
    """Returns the comparison as JSON data. An error is None if either result is not finite: JSON has no infinity."""
    sides, warm = {"stock": stock.timings, "ours": ours.timings}, SHORT_DAY.index(WARM)
    queues: list[dict[str, Any]] = []
    for number, queue in enumerate(SHORT_DAY):
        mine, theirs = ours.timings[number], stock.timings[number]
        errors = {"latent": mine.distance(theirs), "picture": mine.picture_distance(theirs)}
        queues.append(
            {
                "title": queue.title,
                "seconds": {side: timings[number].seconds for side, timings in sides.items()},
                "wait": {
                    side: max(0, timings[number].seconds - timings[warm].seconds) for side, timings in sides.items()
                },
                "error": {what: error if math.isfinite(error) else None for what, error in errors.items()},
                "status": mine.lines,
                "replayed": sorted(mine.replayed),
            }
        )
    stand_in, error = standins.parse(ours.checkpoint), ours.transformer.distance(stock.transformer)
    transformer = {
        "step_ms": {"stock": stock.transformer.step_ms, "ours": ours.transformer.step_ms},
        "error": {"latent": error if math.isfinite(error) else None},
        "status": ours.transformer.lines,
        "replayed": sorted(ours.transformer.replayed),
    }
    checked: list[Any] = [*queues, transformer]
    return {
        "machine": ours.facts,
        "checkpoint": ours.checkpoint,
        "stand_ins": stand_in and stand_in.size,
        "step_ms": {side: timings[warm].step_ms for side, timings in sides.items()},
        "queues": queues,
        "transformer": transformer,
        "agrees": all(
            error is not None and error <= _MAX_ERROR for each in checked for error in each["error"].values()
        ),
    }


def _ratio(times: dict[str, float], has_replayed: bool) -> str:
    """Formats the speed-up ratio. If nothing replayed there is none, because two stock runs differ only by noise."""
    return f"{times['stock'] / times['ours']:.2f}" if has_replayed else "both stock"


def _error(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"


def markdown(data: dict[str, Any]) -> Iterator[str]:
    choices = (machine := dict(data["machine"])).pop("Kernel choice", "")
    yield "; ".join(f"{name}: {value or 'none'}" for name, value in machine.items())
    yield ""
    shrunk = ", shrunk to fit it" if shrink_for(data["checkpoint"]) > 1 else ""
    model = f"{data['checkpoint']}{' (a stand-in with seeded weights)' if data['stand_ins'] else ''}"
    yield f"{model}. A queue is {WARM.steps} steps at {WARM.size[0]}x{WARM.size[1]} and a decode{shrunk}."
    yield ""
    rows = [["", "Stock", "onediff-comfy", "Times as fast", "Latent error", "Picture error"]]
    step = data["step_ms"]
    ratio = _ratio(step, "UNet" in data["queues"][SHORT_DAY.index(WARM)]["replayed"])
    rows.append(["A step, ms", *(f"{ms:.1f}" for ms in step.values()), ratio, "", ""])
    for queue in data["queues"]:
        seconds = queue["seconds"]
        times = [f"{seconds[side]:.2f} ({wait:.2f})" for side, wait in queue["wait"].items()]
        errors = map(_error, queue["error"].values())
        rows.append([f"{queue['title']}, s (wait)", *times, _ratio(seconds, bool(queue["replayed"])), *errors])
    flux = data["transformer"]
    times = [f"{ms:.1f}" for ms in flux["step_ms"].values()]
    ratio = _ratio(flux["step_ms"], bool(flux["replayed"]))
    rows.append(["A step of three seeded Flux blocks, ms", *times, ratio, _error(flux["error"]["latent"]), ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        yield "| " + " | ".join(map(str.ljust, row, widths)) + " |"
    yield ""
    yield f"A wait is the time beyond '{WARM.title}'. On a first run, ours includes compiling the kernels."
    yield ""
    first_queue_of: dict[str, str] = {}
    for queue in data["queues"]:
        first_queue_of.update({line: queue["title"] for line in queue["status"] if line not in first_queue_of})
    yield from (f"- {title}: {line}" for line, title in first_queue_of.items())
    yield from (f"- Flux: {line}" for line in flux["status"])
    yield from (f"- Kernel choice: {line}" for line in choices.splitlines())
    if not data["agrees"]:
        yield ""
        yield "The two sides do not give the same picture. Please report this table."
