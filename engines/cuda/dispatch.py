"""Dispatches each fused call to its kernel, or to its torch reference if the kernel refuses or fails."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from ...graph.fallback import OUR_FAULT, Note, first_line, is_out_of_memory
from .fused import Unfit

log = logging.getLogger("onediff_comfy")

Function = Callable[..., Any]


@functools.cache
def log_refusal(operation: Function, reason: str) -> None:
    """Logs why a kernel raised `Unfit`, once for each operation and reason."""
    log.debug("The %s kernel does not fit: %s", operation.__name__, reason)


def resolve(node: fx.Node, kernels: Mapping[Function, Function], notes: set[str]) -> Any:
    reference: Any = node.target
    if reference not in kernels:
        return reference
    failure: str | None = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal failure
        if failure is None:
            try:
                return kernels[reference](*args, **kwargs)
            except Unfit as refusal:
                log_refusal(reference, str(refusal))
                return reference(*args, **kwargs)
            except Exception as error:  # A build that the driver refuses, or a shape that cuDNN rejects.
                if is_out_of_memory(error) or (
                    torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
                ):
                    raise  # The kernel is not at fault.
                log.debug("The %s kernel failed", reference.__name__, exc_info=True)
                failure = f"{reference.__name__} runs on torch because its kernel failed: {first_line(error)}"
        notes.add(Note(failure, OUR_FAULT, costs_speed=True))
        return reference(*args, **kwargs)

    return call
