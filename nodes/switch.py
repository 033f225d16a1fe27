"""The node that "Speed up every workflow" adds to a prompt. Users do not place it."""

from typing import Any

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..host.settings import Settings
from ..host.switch.hiding import hide_added
from ..host.switch.rewrite import NODE
from ..host.switch.values import sped_up
from ..host.switch.watch import watch_samplers
from .schema import CATEGORY, socket


class _EveryType(str):
    """Other nodes may compare the type that they receive with their own."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return True

    def __ne__(self, other: object) -> bool:
        return False


class Switch:
    """It declares one input alone, since ComfyUI cannot call a node that has an empty list beside other inputs."""

    TITLE = "Added by the OneDiff switch"
    DESCRIPTION = "The switch adds this node to a prompt by itself. In a workflow, use Model Speedup."
    CATEGORY = CATEGORY
    DEPRECATED = True
    """This keeps it out of the page's search."""
    NOT_IDEMPOTENT = True
    RETURN_TYPES = (_EveryType("*"),)
    OUTPUT_IS_LIST = (True,)
    OUTPUT_TOOLTIPS = ("The same, with its models sped up.",)
    FUNCTION = "speed_up"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}, "optional": {"value": socket(_EveryType("*"), "A model, or a pipe that holds some.")}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> bool:
        """ComfyUI asks before the prompt's first node runs, even if this one is cached."""
        _begin()
        return False

    def speed_up(self, **given: Any) -> tuple[list[Any]]:
        _begin()  # With --cache-none, ComfyUI has not asked.
        node_id = get_executing_context().node_id
        inputs = get_progress_state().dynprompt.get_node(node_id)["inputs"]
        settings = Settings(inputs.get("engine", "auto"), node_id)
        return ([sped_up(value, inputs.get("type"), settings) for value in given.values()],)


def _begin() -> None:
    progress = get_progress_state()
    hide_added(progress.dynprompt)
    watch_samplers(progress)


NODES: dict[str, type] = {NODE: Switch}
