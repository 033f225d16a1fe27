"""Checks that ComfyUI has the APIs that we use, at the point of use. Any other error is then a bug of ours."""

import pkgutil
from contextlib import suppress
from typing import Any

from ..graph.fallback import Fallback


def require(owner: Any, names: str) -> Any:
    """Returns `owner`, imported first if it is a module name. Raises `Fallback` if it lacks any of `names`."""
    subject = owner if isinstance(owner, str) else getattr(owner, "__name__", type(owner).__name__)
    if isinstance(owner, str):
        with suppress(ImportError, AttributeError):
            owner = pkgutil.resolve_name(owner)
    if missing := [name for name in names.split() if not hasattr(owner, name)]:
        raise Fallback(
            f"this ComfyUI lacks {subject}.{missing[0]}, which onediff-comfy relies on",
            "update both",
            summary="This ComfyUI and this onediff-comfy do not fit together. Update both.",
        )
    return owner
