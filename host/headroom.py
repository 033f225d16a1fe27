"""How much VRAM may still be taken before dynamic VRAM starts to evict weights."""

import ctypes
import functools
import math
import sys
from typing import Any

import torch

from ..engines.cuda import driver
from . import nvml

_WINDOWS_MARGIN = 512 << 20
"""On Windows, dynamic VRAM evicts once it is this close to the process's budget, or NVML reports this little free."""


class _Adapter(ctypes.Structure):
    """D3DKMT_OPENADAPTERFROMLUID"""

    _fields_ = (("luid", ctypes.c_uint32 * 2), ("handle", ctypes.c_uint32))


class _VideoMemory(ctypes.Structure):
    """D3DKMT_QUERYVIDEOMEMORYINFO. The zeros that it starts with ask for this process and the card's own memory."""

    _fields_ = (
        ("process", ctypes.c_void_p),
        ("adapter", ctypes.c_uint32),
        ("segment_group", ctypes.c_int32),
        ("budget", ctypes.c_uint64),
        ("usage_and_reservations", ctypes.c_uint64 * 3),
        ("physical_adapter", ctypes.c_uint32),
    )


def unavailable(device: torch.device) -> float:
    """The bytes that the driver calls free, but that ComfyUI's flags or Windows want left alone."""
    import comfy
    from comfy.cli_args import args

    nbytes = getattr(args, "vram_headroom", 0) * 2**30
    is_dynamic = getattr(getattr(comfy, "memory_management", None), "aimdo_enabled", False)
    if is_dynamic and sys.platform == "win32":
        nbytes += max(0, torch.cuda.mem_get_info(device)[0] - (_free_on_windows(device) - _WINDOWS_MARGIN))
    return nbytes


def _free_on_windows(device: torch.device) -> float:
    """The lower of the two figures that dynamic VRAM watches. It ignores one that cannot be read, and so do we."""
    from comfy.cli_args import args
    from comfy_aimdo import control

    figures = [math.inf]
    if budget := _windows_budget(device.index):
        figures.append(budget - control.get_total_vram_usage())
    if not getattr(args, "disable_nvml_pressure", False) and (free := nvml.free_memory(device)) is not None:
        figures.append(free)
    return min(figures)


def _windows_budget(index: int) -> int:
    """It shrinks when other programs need the card. Zero for a card that Windows does not manage, as in TCC mode."""
    query = _VideoMemory(adapter=_adapter(index))
    _gdi().D3DKMTQueryVideoMemoryInfo(ctypes.byref(query))
    return query.budget


@functools.cache
def _adapter(index: int) -> int:
    adapter = _Adapter()
    driver.library().cuDeviceGetLuid(adapter.luid, ctypes.byref(ctypes.c_uint()), index)
    _gdi().D3DKMTOpenAdapterFromLuid(ctypes.byref(adapter))
    return adapter.handle


@functools.cache
def _gdi() -> Any:
    return ctypes.CDLL("gdi32.dll")
