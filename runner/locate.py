"""Finds the ComfyUI to run, and the GPU to run it on, without importing either."""

import functools
import importlib.util
import os
import runpy
import subprocess
from pathlib import Path

from .errors import RunnerError

PACK = Path(__file__).absolute().parents[1]
OLDEST_COMFYUI = "0.3.75"


def find_comfyui(named: str | Path | None = None) -> Path:
    """Returns the ComfyUI folder: `named`, else `COMFYUI_DIR`, else the one around this pack, else the pinned copy."""
    if named := named or os.environ.get("COMFYUI_DIR"):
        folder = Path(named).expanduser().resolve()
        if not _is_comfyui(folder):
            raise RunnerError(f"{folder} is not a ComfyUI folder: it lacks main.py or comfyui_version.py")
    else:
        folder = next(filter(_is_comfyui, PACK.parents), None) or _pinned_copy()
    version = comfyui_version(folder)
    if _numbers(version) < _numbers(OLDEST_COMFYUI):
        raise RunnerError(f"{folder} is ComfyUI {version}; update it to {OLDEST_COMFYUI} or later")
    return folder


def _pinned_copy() -> Path:
    """Returns the pinned ComfyUI. The registry's package omits `pinned.py`, since packs may not download packages."""
    if importlib.util.find_spec(".pinned", __package__) is None:
        raise RunnerError(
            f"{PACK} is not inside a ComfyUI folder. Name the folder with ComfyUI's main.py in --comfyui or COMFYUI_DIR"
        )
    from .pinned import pinned_copy

    return pinned_copy()


def comfyui_version(folder: Path) -> str:
    return str(runpy.run_path(str(folder / "comfyui_version.py"))["__version__"])


def _is_comfyui(folder: Path) -> bool:
    return (folder / "main.py").is_file() and (folder / "comfyui_version.py").is_file()


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdecimal()]


@functools.cache
def has_gpu() -> bool:
    """Returns True if there is an NVIDIA GPU and torch is a CUDA build. It does not import torch."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(runpy.run_path(str(Path(torch.origin).with_name("version.py"))).get("cuda")) and driver_sees_gpu()


def driver_sees_gpu() -> bool:
    try:
        return b"GPU " in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    except OSError:
        return Path("/dev/nvidiactl").exists()
