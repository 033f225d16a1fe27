"""Brings Triton up on a thread of its own, so that its import and its compiles overlap with loading the models."""

import functools
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from ...graph.fallback import first_line
from .dispatch import Function

log = logging.getLogger("onediff_comfy")

_thread = ThreadPoolExecutor(1, "onediff-comfy")


@functools.cache
def compile_ahead(dtype: torch.dtype, transformers: bool) -> None:
    _thread.submit(_compile, dtype, transformers, torch.cuda.current_device())


def kernels() -> Mapping[Function, Function] | str:
    """The kernels, or why there are none. It waits for the compiles that are under way."""
    return _thread.submit(_load, torch.cuda.current_device()).result()


def _compile(dtype: torch.dtype, transformers: bool, device: int) -> None:
    if not isinstance(_load(device), str):
        from .kernels.ahead import compile_common

        try:
            compile_common(dtype, transformers)
        except Exception:  # A kernel that really fails will do so again when it is needed, and is reported then.
            log.debug("Compiling ahead failed", exc_info=True)


@functools.cache
def _load(device: int) -> Mapping[Function, Function] | str:
    torch.cuda.set_device(device)
    if torch.cuda.get_device_capability() < (8, 0):
        return "Triton needs an RTX 30 series card or newer"
    try:
        import triton

        from .kernels import KERNELS

        triton.runtime.driver.active.get_current_target()  # Builds Triton's driver module, which takes a C compiler.
    except ImportError:
        return "Triton 3.4 or later is missing (pip install triton, or triton-windows on Windows)"
    except Exception as error:
        return f"Triton does not start: {first_line(error)}"
    return KERNELS
