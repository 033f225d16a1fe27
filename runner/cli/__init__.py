"""The `onediff-comfy` command."""

from .main import main

__all__ = ["main"]
