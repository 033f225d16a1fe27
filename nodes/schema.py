"""Helpers for ComfyUI's input schemas, and the inputs that several nodes share."""

from typing import Any

Input = tuple[Any, dict[str, Any]]

CATEGORY = "OneDiff"
NODE_ID = {"node_id": "UNIQUE_ID"}


def socket(kind: str, tooltip: str) -> Input:
    return kind, {"tooltip": tooltip}


def choice(choices: list[str], tooltip: str) -> Input:
    return choices, {"tooltip": tooltip}


def integer(default: int, low: int, high: int, tooltip: str) -> Input:
    return "INT", {"default": default, "min": low, "max": high, "tooltip": tooltip}


def toggle(default: bool, tooltip: str) -> Input:
    return "BOOLEAN", {"default": default, "tooltip": tooltip}


def text(default: str, tooltip: str) -> Input:
    return "STRING", {"default": default, "tooltip": tooltip}


def hidden_widget(widget: Input) -> Input:
    """Hides a widget, which keeps its position among a saved node's values."""
    return widget[0], {**widget[1], "hidden": True}


SEARCH_ALIASES = ("onediff", "faster", "accelerate")
IGNORED = "Ignored. Kept so that onediff workflows open."
BOOSTER = socket("CUSTOM_BOOSTER", "Lossy extras from Apply Model Booster. Leave it empty to keep the picture.")
ENGINE = choice(
    ["auto", "oneflow", "cuda"], "auto takes cuda on an NVIDIA GPU, OneFlow on a CPU if installed, else stock."
)
