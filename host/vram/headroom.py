"""Computes how much VRAM must stay free so that dynamic VRAM does not start to evict weights."""

import ctypes
import functools
import math
import sys
from typing import Any

import torch

from ...engines.cuda import driver
from . import nvml

_WINDOWS_MARGIN = 512 << 20
"""On Windows, dynamic VRAM evicts within this many bytes of the process's budget, or if NVML reports less free."""


class _Adapter(ctypes.Structure):
    """D3DKMT_OPENADAPTERFROMLUID"""

    _fields_ = (("luid", ctypes.c_uint32 * 2), ("handle", ctypes.c_uint32))


class _VideoMemory(ctypes.Structure):
    """D3DKMT_QUERYVIDEOMEMORYINFO. Zeroed fields select the current process and the GPU's local memory."""

    _fields_ = (
        ("process", ctypes.c_void_p),
        ("adapter", ctypes.c_uint32),
        ("segment_group", ctypes.c_int32),
        ("budget", ctypes.c_uint64),
        ("usage_and_reservations", ctypes.c_uint64 * 3),
        ("physical_adapter", ctypes.c_uint32),
    )


def unavailable(device: torch.device) -> float:
    """Returns the bytes that the driver reports as free, but that ComfyUI's flags or Windows' limits reserve."""
    import comfy
    from comfy.cli_args import args

    nbytes = getattr(args, "vram_headroom", 0) * 2**30
    is_dynamic = getattr(getattr(comfy, "memory_management", None), "aimdo_enabled", False)
    if is_dynamic and sys.platform == "win32":
        nbytes += max(0, torch.cuda.mem_get_info(device)[0] - (_free_on_windows(device) - _WINDOWS_MARGIN))
    return nbytes


def _free_on_windows(device: torch.device) -> float:
    """Returns the lower of the free WDDM budget and NVML's free memory. Like dynamic VRAM, it skips a missing one."""
    from comfy.cli_args import args
    from comfy_aimdo import control

    limits = [math.inf]
    if budget := _windows_budget(device.index):
        limits.append(budget - control.get_total_vram_usage())
    if not getattr(args, "disable_nvml_pressure", False) and (free := nvml.free_memory(device)) is not None:
        limits.append(free)
    return min(limits)


def _windows_budget(index: int) -> int:
    """Returns this process's WDDM memory budget, which shrinks when other programs need the GPU.

    The budget is zero for a GPU that WDDM does not manage, as in TCC mode.
    """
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
