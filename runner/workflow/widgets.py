"""Names for a node's widget values, which the UI format saves as a bare list."""

from collections.abc import Iterator, Mapping
from typing import Any

from .errors import expect

_DYNAMIC_COMBO = "COMFY_DYNAMICCOMBO_V3"  # Its choice brings further widgets with it.
_BLANK = {"INT": 0, "FLOAT": 0, "BOOLEAN": False, "STRING": "", "MARKDOWN": "", "TEXTAREA": "", "COLOR": "#000000"}


class Input:
    """One input of a node type, as /object_info describes it."""

    def __init__(self, name: str, spec: Any) -> None:
        self.name = name
        self.options: Mapping[str, Any] = (spec[1] if len(spec) > 1 else None) or {}
        listed = not isinstance(spec[0], str)
        self.kind: str = self.options.get("widgetType") or ("COMBO" if listed else spec[0])
        self.choices = list(spec[0] if listed else self.options.get("options") or ())
        self.branches: list[Mapping[str, Any]] = []
        if self.kind == _DYNAMIC_COMBO:
            self.kind, self.branches, self.choices = "COMBO", self.choices, [item["key"] for item in self.choices]

    @property
    def has_widget_type(self) -> bool:
        drawn_by_the_page = self.options.get("widgetType") or self.options.get("socketless")
        return self.kind == "COMBO" or self.kind in _BLANK or bool(drawn_by_the_page)

    @property
    def default(self) -> Any:
        return self.options.get("default", self.choices[0] if self.choices else _BLANK.get(self.kind))

    @property
    def companions(self) -> int:
        """How many saved values after this one belong to its "control after generate" widgets."""
        if not self.options.get("control_after_generate", self.kind == "INT" and self.name in ("seed", "noise_seed")):
            return 0
        return 2 if self.kind == "COMBO" else 1


def declared_inputs(info: Mapping[str, Any], prefix: str = "") -> Iterator[Input]:
    """A node type's inputs in the order that the page lays them out."""
    for group in ("required", "optional"):
        specs = info["input"].get(group) or {}
        for name in info.get("input_order", {}).get(group, specs):
            yield Input(prefix + name, specs[name])


def widget_values(info: Mapping[str, Any], saved: Any, label: str) -> dict[str, Any]:
    """Pair saved values with their widgets. Widgets newer than the file get their defaults."""
    by_name = saved if isinstance(saved, dict) else {}
    in_order = [] if by_name else expect(saved or [], list, f"The widgets_values of {label}")
    pending = [item for item in declared_inputs(info) if item.has_widget_type]
    # Front ends before 1.16 saved a placeholder for each socket that has a widget's type.
    # They predate dynamic combos, whose extra values could pass for placeholders.
    count = sum(1 + item.companions for item in pending)
    placeholders = len(in_order) == count and not any(item.branches for item in pending)
    values: dict[str, Any] = {}
    position = 0
    while pending:
        item = pending.pop(0)
        if item.options.get("forceInput"):
            position += 1 + item.companions if placeholders else 0
            continue
        value = in_order[position] if position < len(in_order) else by_name.get(item.name, item.default)
        values[item.name] = value
        position += 1 + item.companions
        for branch in item.branches:
            if branch["key"] == value:
                inner = declared_inputs({"input": branch["inputs"]}, f"{item.name}.")
                pending[:0] = [child for child in inner if child.has_widget_type]
    return values
