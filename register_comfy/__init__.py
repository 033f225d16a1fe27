"""The registry: torch operations with their OneFlow equivalents, and the ComfyUI patches that convert."""

from . import guidance
from .ops import register_op
from .patches import register_patch

__all__ = ["guidance", "register_op", "register_patch"]
