"""The location of the pack's disposable on-disk cache."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if named := os.environ.get("ONEDIFF_COMFY_CACHE"):
        return Path(named).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onediff-comfy"
