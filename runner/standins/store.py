"""Caches stand-ins on disk, and registers them with the ComfyUI in this process."""

import logging
from pathlib import Path

from ...engines.disk import cache_folder
from ..cache import locked
from ..errors import RunnerError
from ..result import Prompt
from .catalogue import FAMILIES, StandIn, parse
from .transformers import TRANSFORMERS

log = logging.getLogger("onediff_comfy.runner")

_REVISION = 2  # Increment this when the file for an unchanged architecture changes.


def provide(name: str) -> Path:
    """Returns a stand-in's path, and registers it with ComfyUI's loaders. A missing or stale file is regenerated."""
    stand_in = parse(name)
    if stand_in is None:
        families = "|_".join([*FAMILIES, *TRANSFORMERS])
        form = f"(tiny|full)[_{families}][_controlnet|_lora|_int8|_fp8|_wan_vae|_upscaler_xN][_LETTER].safetensors"
        raise RunnerError(f"{name!r} is not the name of a stand-in, which is {form}")

    import folder_paths

    from . import loading, weights

    loading.enable()
    path = cache_folder() / "stand-ins" / stand_in.folder / name
    receipt, partial = path.with_suffix(".receipt"), path.with_suffix(".partial")
    with locked(path):
        if not (path.is_file() and receipt.is_file() and receipt.read_bytes() == _fingerprint(stand_in, path)):
            log.info("Making the stand-in %s", path)
            try:
                weights.write(stand_in, partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            receipt.write_bytes(_fingerprint(stand_in, path))
            folder_paths.filename_list_cache.clear()
    folder_paths.add_model_folder_path(stand_in.folder, str(path.parent))
    return path


def provide_named(prompt: Prompt) -> None:
    """Provides the stand-ins that a workflow's loaders name."""
    for node in prompt.values():
        for key, value in node["inputs"].items():
            if "_name" in key and isinstance(value, str) and parse(value):
                provide(value)


def _fingerprint(stand_in: StandIn, path: Path) -> bytes:
    """Returns the data that validates a cached file. It includes ComfyUI's version, on which weight names depend."""
    from comfyui_version import __version__

    status = path.stat()
    return repr((_REVISION, __version__, stand_in.architecture, status.st_size, status.st_mtime_ns)).encode()
