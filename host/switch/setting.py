"""Whether the switch is on: for one prompt, for the whole server, or for the user whose request this is."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

SETTING = "OneDiff.SpeedUpEveryWorkflow"
VARIABLE = "ONEDIFF_COMFY_SPEED_UP"
FLAG = "onediff_speed_up"
"""The key in a prompt's `extra_data`."""

request: ContextVar[Any] = ContextVar("request")
"""ComfyUI does not tell a prompt handler whose prompt it is, and each user has their own settings."""


def is_forced() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("1", "true", "yes", "on")


def user(users: Any) -> str | None:
    """The id of the user whose request this is. None if the server has several users, and this is none of them."""
    try:
        return str(users.get_request_user_id(_asking()))
    except KeyError:
        return None


def is_on(users: Any, extra_data: Mapping[str, Any]) -> bool:
    if isinstance(wanted := extra_data.get(FLAG), bool):
        return wanted
    return is_forced() or (user(users) is not None and users.settings.get_settings(_asking()).get(SETTING) is True)


def _asking() -> Any:
    return request.get(SimpleNamespace(headers={}))  # With no request, it is the default user.
