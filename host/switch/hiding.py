"""Shows other nodes the prompt as the user sent it, while ComfyUI executes the one with the switch's nodes.

ComfyUI looks a node up among the ephemeral ones first, and gives nodes and saved files only the original prompt.
"""

from collections import ChainMap
from typing import Any

from ..page.prompts import Prompt
from .rewrite import without_added


class _AsSent(dict[str, Any]):
    def __init__(self, executed: Prompt) -> None:
        super().__init__(without_added(executed))
        self._executed = executed

    def __missing__(self, node_id: str) -> Any:
        """ComfyUI looks here for a node that has failed."""
        return self._executed[node_id]


def hide_added(dynprompt: Any) -> None:
    if isinstance(executed := dynprompt.original_prompt, _AsSent):
        return
    sent = dynprompt.original_prompt = _AsSent(executed)
    for key, node in executed.items():
        if key not in sent:
            dynprompt.ephemeral_prompt[key] = node
        elif node is not sent[key]:  # What a node writes into the prompt's other inputs still takes effect.
            inputs = sent[key]["inputs"]
            rewired = {name: link for name, link in node["inputs"].items() if link is not inputs[name]}
            dynprompt.ephemeral_prompt[key] = {**node, "inputs": ChainMap(rewired, inputs)}
