"""Turns what ComfyUI says about a workflow that failed into one message that names the node and the cause."""

from typing import Any

from .errors import NodeError, RunnerError
from .result import Prompt


def invalid(prompt: Prompt, error: dict[str, Any] | None, node_errors: dict[str, Any]) -> RunnerError:
    """For a workflow that the validator refused, wholly or in part."""
    for node_id, entry in node_errors.items():
        reason = entry["errors"][0]
        return NodeError(node_id, entry["class_type"], f"{reason['message']}: {reason['details']}")
    assert error is not None
    return RunnerError(f"{error['message']} {error['details']}".strip())


def failed(prompt: Prompt, outputs: dict[str, list[list[Any]]], node_id: str, cause: BaseException) -> RunnerError:
    """For a node that raised."""
    return NodeError(node_id, prompt[node_id]["class_type"], f"{type(cause).__name__}: {cause}")
