"""Chooses the checkpoint to time. Import this after ComfyUI has started."""

import logging
from pathlib import Path

import folder_paths
from safetensors import SafetensorError, safe_open

from .. import standins
from ..errors import RunnerError

log = logging.getLogger("onediff_comfy.runner")

_UNET = "model.diffusion_model.input_blocks.0.0.weight"
_TEXT_ENCODERS = ("conditioner.embedders.1.model.", "cond_stage_model.")
"""The text encoder's key prefix in SDXL and in SD 1 and 2, in order of preference."""


def choose(named: str | None, on_gpu: bool) -> str:
    """Returns the checkpoint's name.

    A CPU gets a full-size model only if it is `named`, since it would take an hour.
    """
    if named and standins.parse(named):
        return named
    available = folder_paths.get_filename_list("checkpoints")
    if named and not folder_paths.get_full_path("checkpoints", named):
        raise RunnerError(f"there is no checkpoint {named}. ComfyUI has: {', '.join(available) or 'none'}")
    if named and _UNET not in _keys(named):
        raise RunnerError(f"{named} is not a safetensors checkpoint of SDXL or another Stable Diffusion UNet")
    if named or not on_gpu:
        return named or "tiny_sdxl.safetensors"
    ranked = [(rank, name) for name in available if (rank := _rank(name)) is not None]
    if not ranked:
        log.info("There is no SDXL or SD checkpoint, so a stand-in of about 6 GB is used")
    return min(ranked)[1] if ranked else "full_sdxl.safetensors"


def file_of(name: str) -> Path:
    """Returns the checkpoint's path, after reading it into the page cache so that neither side waits for the disk."""
    path = standins.provide(name) if standins.parse(name) else Path(folder_paths.get_full_path("checkpoints", name))
    with path.open("rb") as file:
        while file.read(16 << 20):
            pass
    return path


def _rank(name: str) -> int | None:
    keys = _keys(name)
    is_complete = _UNET in keys and any(key.startswith("first_stage_model.") for key in keys)
    found = (rank for rank, start in enumerate(_TEXT_ENCODERS) if any(key.startswith(start) for key in keys))
    return next(found, None) if is_complete else None


def _keys(name: str) -> list[str]:
    """Returns a safetensors file's keys, or an empty list for another format or a broken download."""
    try:
        with safe_open(folder_paths.get_full_path("checkpoints", name) or name, "numpy") as file:
            return list(file.keys())
    except (SafetensorError, OSError):
        return []
