"""A model that cannot be sped up passes through, with the reason on its node."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from ..deploy.backends import NoEngine, choose
from ..engines.base import Engine, first_line
from ..engines.cuda.engine import CudaEngine
from ..engines.cuda.passes.fp8 import Selection
from . import memory, status
from .settings import Settings

log = logging.getLogger("onediff_comfy")

Accelerate = Callable[[Any, Settings], Any]

NO_DEEP_CACHE = "DeepCache is not applied"


class StaysStock(Exception):
    """The message is the reason, and the remedy if there is one."""


def or_stock(model: str) -> Callable[[Accelerate], Accelerate]:
    """The decorated function must change nothing but its own clones, so that giving up halfway leaves no trace."""

    def decorate(accelerate: Accelerate) -> Accelerate:
        @functools.wraps(accelerate)
        def guarded(stock: Any, settings: Settings) -> Any:
            missed = f"; {NO_DEEP_CACHE}" if model == "UNet" and settings.boosters.deep_cache else ""
            try:
                status.begin(settings.node_id)
                return accelerate(stock, settings)
            except StaysStock as reason:
                status.stay_stock(settings.node_id, model, str(reason) + missed)
            except (ImportError, AttributeError, TypeError) as error:
                log.debug("A seam into ComfyUI is missing", exc_info=True)
                status.stay_stock(settings.node_id, model, missing_hook(error) + missed)
            return stock

        return guarded

    return decorate


def missing_hook(error: Exception) -> str:
    return f"this ComfyUI lacks something that onediff-comfy relies on ({first_line(error)}); update both"


def engine_for(settings: Settings, device: torch.device, dtype: torch.dtype, *, transformers: bool = True) -> Engine:
    """An engine that was asked for by name and cannot run is an error."""
    from comfy.cli_args import args

    try:
        engine = choose(settings.engine, torch.device(device), dtype)
    except NoEngine as reason:
        if settings.engine != "auto":
            raise
        raise StaysStock(str(reason)) from None
    memory.declare(engine, torch.device(device))  # Now, while the node can still give up if ComfyUI has changed.
    if isinstance(engine, CudaEngine):
        engine.capture = not getattr(args, "disable_cuda_graphs", False)
        engine.expect(dtype, transformers=transformers)
    if transformers and (wanted := settings.boosters.quantization):
        if isinstance(engine, CudaEngine) and engine.has_fp8():
            return engine.quantized(Selection(wanted.linear_percentage, wanted.linear_density))
        status.say(settings.node_id, "Quantization runs exact: fp8 needs the cuda engine and an RTX 40 series or newer")
    return engine
