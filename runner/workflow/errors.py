"""The workflow reader's exception, and the type checks that raise it."""

from typing import Any, TypeVar

T = TypeVar("T")

USE_API_FORMAT = "Open the workflow in ComfyUI, choose Export (API), and run that file."

_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number"}


class WorkflowError(ValueError):
    """A workflow cannot be read or converted. The message is written for the user."""


def expect(value: Any, kind: type[T], what: str) -> T:
    """Returns `value` if it has the JSON type `kind`, and raises `WorkflowError` otherwise."""
    if not isinstance(value, kind):
        found = "missing" if value is None else f"{value!r:.40}"
        raise WorkflowError(f"{what} should be {_KINDS[kind]}, but is {found}.")
    return value


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Returns `value` as a list of JSON objects. A missing value counts as an empty list."""
    return [expect(item, dict, f"Each of {what}") for item in expect(value or [], list, f"The list of {what}")]


def node_label(node_id: str, class_type: str) -> str:
    return f"node {node_id} ({class_type})"
