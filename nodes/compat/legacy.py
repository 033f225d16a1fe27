"""Turns a row of the compatibility table into a ComfyUI node class."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...host.status import tracking
from ..schema import CATEGORY, IGNORED, NODE_ID, Input

Inputs = Mapping[str, Input]
Implementation = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True)
class LegacyNode:
    title: str
    description: str
    required: Inputs | Callable[[], Inputs]
    """The required inputs, or a function that returns them if they include a file list that must be reread."""
    returns: tuple[str, ...] = ()
    """The output types. A node with none is an output node."""
    run: Implementation | None = None
    """The node's implementation, called with `node_id` and the inputs that are not ignored.

    If it is None, the node passes through its inputs of the returned types, and shows its description.
    """
    optional: Inputs | None = None


class _Node:
    ROW: LegacyNode
    CATEGORY = f"{CATEGORY}/compatibility"
    DEPRECATED = True
    FUNCTION = "execute"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = cls.ROW.required() if callable(cls.ROW.required) else cls.ROW.required
        return {"required": dict(required), "optional": dict(cls.ROW.optional or {}), "hidden": NODE_ID}

    @classmethod
    def VALIDATE_INPUTS(cls, graph: Any = None, static_mode: Any = None, backend: Any = None, mode: Any = None) -> bool:
        """Accepts any saved value for these inputs: ComfyUI skips its list check for the inputs named here."""
        return True

    def execute(self, node_id: str | None = None, **inputs: Any) -> tuple[Any, ...]:
        schema = self.INPUT_TYPES()
        declared = schema["required"] | schema["optional"]
        used = {
            name: inputs[name] for name, spec in declared.items() if name in inputs and spec[1]["tooltip"] != IGNORED
        }
        if self.ROW.run:
            return self.ROW.run(node_id=node_id, **used)
        tracking.say(node_id, self.ROW.description)
        by_type = {declared[name][0]: value for name, value in used.items()}
        return tuple(by_type.get(kind) for kind in self.ROW.returns)


def node_class(name: str, row: LegacyNode) -> type:
    members = {"TITLE": f"{row.title} - OneDiff", "DESCRIPTION": row.description, "RETURN_TYPES": row.returns}
    outputs = {"OUTPUT_NODE": not row.returns, "OUTPUT_TOOLTIPS": (row.description,) * len(row.returns)}
    return type(name, (_Node,), {"ROW": row, **members, **outputs})
