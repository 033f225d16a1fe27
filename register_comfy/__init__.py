"""The registry: torch operations with their OneFlow equivalents, and converters for ComfyUI patches."""

from . import guidance, image_prompts, oneflow_ops
from .ops import register_op
from .patches import register_patch
from .pure_ops import register_pure

__all__ = ["guidance", "image_prompts", "oneflow_ops", "register_op", "register_patch", "register_pure"]
