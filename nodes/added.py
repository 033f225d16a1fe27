"""The nodes that the switch and "Measure against stock" add to a prompt. Users do not place them."""

from typing import Any

from ..host.page.plan import END
from ..host.switch.rewrite import NODE
from .schema import CATEGORY, socket


class _InternalNode:
    CATEGORY = CATEGORY
    DEPRECATED = True
    """`DEPRECATED` hides the node from the page's search."""
    RETURN_TYPES = ()


class SwitchMarker(_InternalNode):
    """The switch's marker. It never executes, but must be registered because ComfyUI rejects unknown node types."""

    TITLE = "Added by the OneDiff switch"
    DESCRIPTION = "The switch adds this node to a prompt by itself. In a workflow, use Model Speedup."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}


class MeasurementSink(_InternalNode):
    TITLE = "Added by Measure against stock"
    DESCRIPTION = "A measurement asks for a result with this node, which saves and shows nothing."
    OUTPUT_NODE = True
    FUNCTION = "discard"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": socket("*", "The result.")}}

    @classmethod
    def VALIDATE_INPUTS(cls, input_types: Any) -> bool:
        return True

    def discard(self, value: Any) -> tuple[()]:
        return ()


NODES: dict[str, type] = {NODE: SwitchMarker, END: MeasurementSink}
