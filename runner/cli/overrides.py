"""`--set NODE.INPUT=VALUE`."""

import argparse
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...host.page.prompts import title
from ..errors import NodeError, RunnerError
from ..result import Prompt
from ..workflow.widgets import Input, declared_inputs

_EXPECTED = {"INT": "a whole number", "FLOAT": "a number", "BOOLEAN": "true or false"}


@dataclass(frozen=True)
class Override:
    node: str
    input: str
    text: str

    @classmethod
    def parse(cls, argument: str) -> "Override":
        if match := re.fullmatch(r"([^=]+)\.([^=.]+)=(.*)", argument, re.DOTALL):
            return cls(*match.groups())
        raise argparse.ArgumentTypeError(f"{argument!r} is not NODE.INPUT=VALUE, such as KSampler.seed=7")

    def apply(self, prompt: Prompt, object_info: Mapping[str, Any]) -> str:
        """Sets the input in `prompt`, and returns the id of the changed node."""
        node_id = self._find(prompt)
        class_type = prompt[node_id]["class_type"]
        widgets = {item.name: item for item in declared_inputs(object_info[class_type]) if item.has_widget_type}
        if self.input not in widgets:
            known = ", ".join(widgets) or "none"
            raise NodeError(node_id, class_type, f"{self.input!r} is not an input that can be set; those are: {known}")
        try:
            prompt[node_id]["inputs"][self.input] = self._value(widgets[self.input])
        except ValueError:
            expected = _EXPECTED[widgets[self.input].kind]
            raise NodeError(node_id, class_type, f"{self.input} must be {expected}, not {self.text!r}") from None
        return node_id

    def _find(self, prompt: Prompt) -> str:
        if self.node in prompt:
            return self.node
        names = {node_id: (node["class_type"], title(node)) for node_id, node in prompt.items()}
        found = [node_id for node_id in prompt if self.node in names[node_id]]
        if len(found) == 1:
            return found[0]
        listed = ", ".join(f"{node_id} ({names[node_id][1]})" for node_id in found or prompt)
        problem = "more than one node is" if found else "no node is"
        raise RunnerError(f"--set: {problem} called {self.node!r}. Choose an id from {listed}")

    def _value(self, widget: Input) -> Any:
        if widget.kind == "INT":
            return int(self.text)
        if widget.kind == "FLOAT":
            if not math.isfinite(number := float(self.text)):  # NaN would pass ComfyUI's range check.
                raise ValueError(self.text)
            return number
        if widget.kind == "BOOLEAN":
            return bool(("false", "true").index(self.text.lower()))
        return next((choice for choice in widget.choices if str(choice) == self.text), self.text)
