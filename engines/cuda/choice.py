"""Which kinds of work go to our kernels, and which to the library's.

A race's result is kept on disk, so that a seed gives the same bits after a restart.
"""

import ctypes
import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable

import torch

from ...graph.fallback import Fallback, is_out_of_memory
from ..disk import cache_folder
from . import archive, driver, race
from .kernels import launch

log = logging.getLogger("onediff_comfy")

VARIABLE = "ONEDIFF_COMFY_KERNELS"
_KINDS = [kind for kind in race.HEATS if kind != race.WIDE]
_FORCED = {"ours": set(_KINDS), "library": set[str]()}


def ours(device: torch.device) -> set[str]:
    """The first call may run the race, so it must not come from inside a capture."""
    if setting := _setting():
        return _FORCED[setting]
    try:
        return {kind for kind, speed_up in _speed_ups(device).items() if speed_up >= race.MARGIN}
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        log.warning("VRAM is too short to time our kernels against torch's, so torch's are used for now")
        return set()


def put_off(device: torch.device) -> Callable[[], set[str]]:
    """`ours`, for when it is first needed. By then the driver has compiled the kernels, while the weights uploaded."""
    _setting()
    return functools.cache(functools.partial(ours, device))


def describe(device: torch.device) -> str:
    chosen, results = ours(device), {} if _setting() else _speed_ups(device)
    remarks = {
        kind: f" (ours {speed_up:.2f} times as fast)" if speed_up else " (ours cannot run or disagree)"
        for kind, speed_up in results.items()
    }
    choices = [f"{kind} {'ours' if kind in chosen else 'torch'}{remarks.get(kind, '')}" for kind in _KINDS]
    choices += [f"in {race.WIDE}"] * (race.WIDE in chosen)
    return f"{', '.join(choices)}, by {f'{VARIABLE}={_setting()}' if _setting() else 'a race on this card'}"


def _setting() -> str:
    if (setting := os.environ.get(VARIABLE, "").strip().lower()) not in (*_FORCED, ""):
        raise Fallback(f"{VARIABLE} is {setting!r}", "set it to ours or library, or remove it")
    return setting


@functools.cache
def _speed_ups(device: torch.device) -> dict[str, float]:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        file = cache_folder() / "races" / hashlib.sha256(repr(_circumstances()).encode()).hexdigest()[:16]
        try:
            kept = json.loads(file.read_bytes())
            return {kind: float(kept[kind]) for kind in race.HEATS}
        except (OSError, ValueError, LookupError, TypeError):
            results = race.speed_ups(device)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(results))
    except OSError as error:
        log.warning("The kernels will race again after a restart, because the result cannot be saved: %s", error)
    return results


def _circumstances() -> tuple[object, ...]:
    """All that can change the result. torch's version stands for its libraries'."""
    driver.check(driver.library().cuDriverGetVersion(ctypes.byref(version := ctypes.c_int())))
    software = version.value, torch.__version__, archive.contents()["digest"]
    return torch.cuda.get_device_name(), launch.card(), *software, launch.accumulates_in_half(torch.float16)
