"""Converts saved workflows to the prompt that ComfyUI executes. Needs neither torch nor ComfyUI."""

from .errors import WorkflowError
from .files import read_workflow
from .prompt import to_prompt

__all__ = ["WorkflowError", "read_workflow", "to_prompt"]
