"""Chooses between our kernels and the library's for each shape class, when a model first needs that class.

The autotuner's timings are kept on disk, so that a seed gives the same bits after a restart.
"""

import ctypes
import functools
import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

import torch

from ...graph.fallback import Fallback, is_out_of_memory
from ..disk import cache_folder
from . import archive, autotune, driver
from .autotune import TORCH, Timings
from .dispatch import Function, log_refusal
from .fused import Unfit
from .kernels import KERNELS, launch
from .tunables import CHAIN, CLASSES, LIBRARY, NARROW, TYPICAL, ShapeClass

log = logging.getLogger("onediff_comfy")

VARIABLE = "ONEDIFF_COMFY_KERNELS"
MARGIN = 1.05
"""The minimum speed-up over the library for our kernel to be chosen."""


class Choices:
    """The chosen kernel for each shape class on one device."""

    def __init__(self, device: torch.device, forced: str) -> None:
        self.device, self.forced = device, forced
        self._winners: dict[tuple[ShapeClass, bool], str] = {}

    def forget(self) -> None:
        """Clears the choices, so that classes which ran out of VRAM during autotuning are tuned again."""
        self._winners.clear()

    def winner(self, shape: ShapeClass) -> str:
        """Returns the chosen candidate's name, or `TORCH`. Autotunes on a miss, but never during a capture."""
        if shape.tunable is CHAIN and not launch.allows_tf32():
            return TORCH
        if self.forced:
            return next(iter(shape.tunable.candidates)) if self.forced == "ours" else TORCH
        if (key := (shape, launch.accumulates_in_half(shape.dtype))) not in self._winners:
            if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return TORCH
            try:
                self._winners[key] = _fastest(_timings(self.device, *key))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                log.warning("VRAM is too short to autotune %s, so torch's kernel is used for now", shape)
                self._winners[key] = TORCH
        return self._winners[key]

    def call(self, operation: Function, *args: Any, **kwargs: Any) -> Any:
        """Runs a tuned operation on the kernel chosen for its shape class, or on the library's if that refuses."""
        if (name := self.winner(shape := CLASSES[operation](*args))) != TORCH:
            try:
                return KERNELS[operation](*args, **kwargs, **shape.tunable.candidates[name])
            except Unfit as refusal:
                log_refusal(operation, str(refusal))
        return LIBRARY[operation](*args, **kwargs)


def setting() -> str:
    """Returns "ours" or "library" if the user has forced that choice, else an empty string."""
    if (forced := os.environ.get(VARIABLE, "").strip().lower()) not in ("ours", "library", ""):
        raise Fallback(
            f"{VARIABLE} is {forced!r}",
            "set it to ours or library, or remove it",
            summary=f"The variable {VARIABLE} has an unknown value. Set it to ours or library, or unset it.",
        )
    return forced


def describe(device: torch.device) -> list[str]:
    """Returns a line with the times for each class that was ever tuned on this card, and for the typical ones."""
    if forced := setting():
        return [f"{forced}, by {VARIABLE}={forced}"]
    for shape in TYPICAL:
        _timings(device, shape, launch.accumulates_in_half(shape.dtype))
    return [
        f"{label}: {_fastest(times)} ({', '.join(f'{name} {ms:.3f} ms' for name, ms in times.items())})"
        for label, times in sorted(_table(_file(device)).items())
    ] or ["torch, since this card has none of the tuned kernels"]


def _fastest(timings: Timings) -> str:
    return min(timings, key=lambda name: timings[name] / (MARGIN if name == TORCH else 1))


@functools.cache
def _timings(device: torch.device, shape: ShapeClass, under_fast: bool) -> Timings:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        takes_fp32 = shape.tunable in (CHAIN, NARROW) and device.type == "cuda"
        if not launch.has_fast_dot(torch.float16 if takes_fp32 else shape.dtype):
            return {TORCH: 0.0}
        table = _table(file := _file(device))
        label = f"{shape}{' under --fast' * under_fast}"
        if TORCH in (kept := table.get(label, {})) and kept.keys() <= {TORCH, *shape.tunable.candidates}:
            return kept
        table[label] = autotune.time_candidates(shape, device)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(_read(file) | table))
    except OSError as error:
        log.warning("The autotuner will run again after a restart, because its result cannot be saved: %s", error)
    return table[label]


def _read(file: Path) -> dict[str, Timings]:
    try:
        kept = json.loads(file.read_bytes())
        return {label: {name: float(ms) for name, ms in times.items()} for label, times in kept.items() if times}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


_table = functools.cache(_read)
"""Returns this process's table of timings, which is loaded from the file once."""


def _file(device: torch.device) -> Path:
    return cache_folder() / "autotune" / hashlib.sha256(repr(_environment(device)).encode()).hexdigest()[:16]


def _environment(device: torch.device) -> tuple[object, ...]:
    """Returns everything that can change a timing. torch's version stands in for cuBLAS's and cuDNN's."""
    driver.check(driver.library().cuDriverGetVersion(ctypes.byref(version := ctypes.c_int())))
    with torch.cuda.device(device):
        return (
            torch.cuda.get_device_name(),
            launch.card(),
            version.value,
            torch.__version__,
            archive.contents()["digest"],
        )
