"""Decides whether the switch is on, from the prompt's flag, the environment variable and the user's setting."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

SETTING = "OneDiff.SpeedUpEveryWorkflow"
VARIABLE = "ONEDIFF_COMFY_SPEED_UP"
FLAG = "onediff_speed_up"
"""The key in a prompt's `extra_data` that turns the switch on or off for that prompt."""

request: ContextVar[Any] = ContextVar("request")
"""The current HTTP request. Settings are per user, and ComfyUI does not tell a prompt handler who sent a prompt."""


def is_forced() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


def user(users: Any) -> str | None:
    """Returns the id of the requesting user, or None if a multi-user server does not know them."""
    try:
        return str(users.get_request_user_id(_current_request()))
    except KeyError:
        return None


def is_on(users: Any, extra_data: Mapping[str, Any]) -> bool:
    if isinstance(wanted := extra_data.get(FLAG), bool):
        return wanted
    return is_forced() or (
        user(users) is not None and users.settings.get_settings(_current_request()).get(SETTING) is True
    )


def _current_request() -> Any:
    return request.get(SimpleNamespace(headers={}))  # Outside a request, use the default user.
