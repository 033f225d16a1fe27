"""Checks that the shipped kernels run on a GPU. Without them the engine is slower than stock, so it falls back."""

import functools

import torch

from ...graph.checksums import hash_kernels
from ...graph.fallback import Fallback, first_line, is_out_of_memory
from . import archive, driver
from .kernels import geglu, launch
from .kernels.checksum import checksum

OLDEST_GENERATION = 75


@functools.cache
def require_kernels(device: torch.device) -> None:
    """Raises `Fallback` if our kernels cannot run. Launches one, since only the driver knows whether it can."""
    with torch.cuda.device(device):
        if "ZLUDA" in torch.cuda.get_device_name():
            raise Fallback(
                "our kernels need an NVIDIA card, and this one runs through ZLUDA",
                summary="OneDiff needs an NVIDIA GPU, and does not run through ZLUDA.",
            )
        if launch.card().generation < OLDEST_GENERATION:
            raise Fallback(
                "our kernels need a GTX 16 or RTX 20 series card, or a newer one",
                summary="OneDiff needs a GTX 16 or RTX 20 series card, or a newer one.",
            )
        try:
            geglu(torch.empty(1, 16, dtype=torch.float16, device=device))
        except (OSError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise Fallback(
                f"NVIDIA's driver cannot load our kernels: {first_line(error)}",
                "update the driver",
                summary="OneDiff cannot run on this NVIDIA driver. Update the driver.",
            ) from None
        hash_kernels[torch.device("cuda", torch.cuda.current_device())] = checksum
        driver.compile_ahead(archive.builds_for(launch.card().generation))
