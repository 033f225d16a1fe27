"""Assigns names to a node's widget values, which the UI format saves as a bare list."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import expect

_DYNAMIC_COMBO = "COMFY_DYNAMICCOMBO_V3"  # A combo whose selected option adds further widgets.
_BLANK = {"INT": 0, "FLOAT": 0, "BOOLEAN": False, "STRING": "", "MARKDOWN": "", "TEXTAREA": "", "COLOR": "#000000"}
_AUTOGROW = "COMFY_AUTOGROW_V3"  # An input that expands to any number of sockets.
_UPLOADS = ("image_upload", "video_upload", "animated_image_upload")
_TAKE_ANY_INPUT = ("CustomCombo",)  # /object_info does not say which nodes have `accept_all_inputs`.
_NEVER_SENT = re.compile(r"(control_after_generate|control_filter_list|upload|audioUI)\Z|\$\$")


@dataclass
class Widgets:
    values: dict[str, Any] = field(default_factory=dict)
    positions: dict[str, int | str] = field(default_factory=dict)
    """The index or key of each value in the saved `widgets_values`."""
    problem: str | None = None
    """The reason why the node cannot run as saved, or None if it can."""


class Input:
    """One input of a node type, as /object_info describes it."""

    def __init__(self, name: str, spec: Any, required: bool) -> None:
        self.name, self.required = name, required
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
    def extra_values(self) -> int:
        """Returns how many saved values after this one are "control after generate" widgets or repeat its parts."""
        if self.kind == "BOUNDING_BOX":
            return 4
        if not self.options.get("control_after_generate", self.kind == "INT" and self.name in ("seed", "noise_seed")):
            return 0
        return 2 if self.kind == "COMBO" else 1


def declared_inputs(info: Mapping[str, Any], prefix: str = "", required: bool | None = None) -> Iterator[Input]:
    """Yields a node type's inputs in the order in which the page lays them out."""
    for group in ("required", "optional"):
        specs = info["input"].get(group) or {}
        for name in info.get("input_order", {}).get(group, specs):
            yield Input(prefix + name, specs[name], group == "required" if required is None else required)


def widget_values(info: Mapping[str, Any], saved: Mapping[str, Any], label: str) -> Widgets:
    """Pairs a saved node's values with their widgets. Widgets newer than the file get their defaults."""
    declared = list(declared_inputs(info))
    pending = [item for item in declared if item.has_widget_type]
    in_order, by_name = _saved_values(saved, pending, label)
    # Front ends before 1.16 saved a placeholder for each socket that has a widget's type.
    # They predate dynamic combos, whose extra values could pass for placeholders.
    count = sum(1 + item.extra_values for item in pending)
    # The page puts the upload button after the required widgets.
    upload = any(item.required and item.options.get(key) for item in pending for key in _UPLOADS)
    placeholders = len(in_order) == count + upload and not any(item.branches for item in pending)
    widgets, position = Widgets(), 0
    while pending:
        item = pending.pop(0)
        if upload and not item.required:
            position, upload = position + 1, False
        if item.options.get("forceInput"):
            position += 1 + item.extra_values if placeholders else 0
            continue
        if position < len(in_order):
            value, widgets.positions[item.name] = in_order[position], position
        else:
            value = by_name.get(item.name, item.default)
        widgets.values[item.name] = value
        position += 1 + item.extra_values
        for branch in item.branches:
            if branch["key"] == value:
                inner = declared_inputs({"input": branch["inputs"]}, f"{item.name}.", required=item.required)
                pending[:0] = [child for child in inner if child.has_widget_type]

    keys = range(len(by_name)) if isinstance(saved.get("widgets_values"), list) else by_name
    widgets.positions.update(zip(by_name, keys, strict=True))
    widgets.values.update({name: value for name, value in by_name.items() if not _NEVER_SENT.match(name)})
    widgets.problem = _page_widget_error(declared, saved) or leftover_error(
        _readable_leftovers(info, in_order[position + upload :])
    )
    return widgets


def leftover_error(values: Iterable[Any]) -> str | None:
    """Returns an error message if any leftover value is not blank. Buttons and dividers save blanks."""
    if left := [value for value in values if value not in (None, "", {}, [])]:
        return f"it has saved values for widgets that only the page knows: {left!r:.200}"
    return None


def _saved_values(saved: Mapping[str, Any], widgets: list[Input], label: str) -> tuple[list[Any], dict[str, Any]]:
    """Returns the saved values as a list and a dict, of which one is empty. The dict is used if its names still fit."""
    values, names = saved.get("widgets_values") or [], saved.get("widgets_values_named")
    if isinstance(values, dict):
        return [], values
    expect(values, list, f"The widgets_values of {label}")
    wanted = {item.name for item in widgets if not item.options.get("forceInput")}
    # The page reads the list, so names that disagree with it are stale or were reordered.
    if isinstance(names, dict) and list(names.values()) == values and wanted <= names.keys():
        return [], names
    return values, {}


def _page_widget_error(declared: list[Input], saved: Mapping[str, Any]) -> str | None:
    """Returns an error message if an unlinked input has a widget type that only the page implements.

    An input of such a type is a widget if the file says so, or if it is required and has no socket.
    """
    sockets = {item["name"].partition(".")[0]: item for item in saved.get("inputs") or ()}
    for item in declared if "inputs" in saved else ():
        if item.has_widget_type or item.kind == _AUTOGROW:
            continue
        socket = sockets.get(item.name)
        is_widget = socket.get("widget") if socket else item.required and saved.get("widgets_values")
        if is_widget and (not socket or socket.get("link") is None):
            return f"its input {item.name!r} is not a socket, and only the page can fill in a {item.kind} widget"
    return None


def _readable_leftovers(info: Mapping[str, Any], left: list[Any]) -> list[Any]:
    """Returns the leftover values that could reach the node. Stock nodes and ours take only their declared inputs."""
    is_stock = info.get("python_module", "").partition(".")[0] in ("nodes", "comfy_extras")
    is_ours = info.get("category", "").startswith("OneDiff")
    if (is_stock or is_ours) and info.get("name") not in _TAKE_ANY_INPUT:
        return []
    return [value for value in left if not (isinstance(value, list) and all(map(_is_preview, value)))]


def _is_preview(item: Any) -> bool:
    """Returns True if `item` is a node's last preview image, as rgthree's Image Comparer saves it."""
    has_keys = isinstance(item, dict) and item.keys() == {"name", "selected", "url"}
    return has_keys and "/view?filename=" in str(item["url"])
