"""The registry: torch operations with their OneFlow equivalents, and the ComfyUI patches that convert."""

from . import guidance, oneflow_ops
from .ops import register_op
from .patches import register_patch

__all__ = ["guidance", "oneflow_ops", "register_op", "register_patch"]
