"""Reads a GPU's free memory from NVML. On Windows, CUDA's own figure ignores what other processes hold."""

import ctypes
import functools
import sys
from typing import Any

import torch


class _Memory(ctypes.Structure):
    """nvmlMemory_t"""

    _fields_ = (("total", ctypes.c_uint64), ("free", ctypes.c_uint64), ("used", ctypes.c_uint64))


def free_memory(device: torch.device) -> int | None:
    """Returns the free bytes of the whole GPU, or None if NVML is missing or does not know the GPU."""
    try:
        library = _library()
    except OSError:
        return None
    # NVML has its own device order, and ignores CUDA_VISIBLE_DEVICES.
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}".encode()
    handle, memory = ctypes.c_void_p(), _Memory()
    if library.nvmlDeviceGetHandleByUUID(uuid, ctypes.byref(handle)):
        return None
    return None if library.nvmlDeviceGetMemoryInfo(handle, ctypes.byref(memory)) else memory.free


@functools.cache
def _library() -> Any:
    library = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    library.nvmlInit_v2()  # If this fails, so does every later call.
    return library
