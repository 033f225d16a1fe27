"""Brings Triton up on a thread of its own, so that its import and its compiles overlap with loading the models."""

import functools
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from ..base import Network
from . import triton_setup
from .dispatch import Function

log = logging.getLogger("onediff_comfy")

_thread = ThreadPoolExecutor(1, "onediff-comfy")


@functools.cache
def compile_ahead(dtype: torch.dtype, network: Network) -> None:
    _thread.submit(_compile, dtype, network, torch.cuda.current_device())


def kernels() -> Mapping[Function, Function] | str:
    """The kernels, or why there are none. It waits for the compiles that are under way."""
    return _thread.submit(_load, torch.cuda.current_device()).result()


def _compile(dtype: torch.dtype, network: Network, device: int) -> None:
    if not isinstance(_load(device), str):
        from .kernels.ahead import compile_common

        compile_common(dtype, network)


@functools.cache
def _load(device: int) -> Mapping[Function, Function] | str:
    torch.cuda.set_device(device)
    if torch.cuda.get_device_capability() < triton_setup.OLDEST_CARD:
        return "Triton needs an RTX 20 series card or newer"
    try:
        import triton

        if triton_setup.release(triton.__version__) < triton_setup.OLDEST_TRITON:
            return str(triton_setup.too_old(triton.__version__))
        triton.runtime.driver.active.get_current_target()  # Builds Triton's driver module, which takes a C compiler.
    except Exception as error:
        log.debug("Triton does not start", exc_info=True)
        return str(triton_setup.explain(error))
    from .kernels import KERNELS

    return KERNELS
