"""One model call at a time. All blocks share the engines' buffers and caches, and a call redirects shared modules."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ...graph.fallback import Fallback

_MANY_OBJECTS = 2000
_PATIENCE = 30
"""Seconds. The thread whose turn it is may itself be waiting for this one."""

_lock = threading.RLock()
_last_users: dict[torch.device, tuple[int, torch.cuda.Stream]] = {}


@contextmanager
def turn(device: torch.device) -> Iterator[None]:
    """Raises `Fallback` if the turn does not come."""
    if not _lock.acquire(timeout=_PATIENCE):
        raise Fallback(
            "another thread kept the engine busy",
            summary="A node ran several models at the same time, and OneDiff takes one at a time.",
        )
    with ExitStack() as stack:
        stack.callback(_lock.release)
        if gc.isenabled():  # Building makes many objects, and a full collection takes up to a second.
            gc.disable()
            stack.callback(_collect_again)
        if device.type == "cuda":
            _wait_for_the_last_user(device)
        yield


def _collect_again() -> None:
    """So many new objects would set off a full collection. They join the oldest ones without being counted as new."""
    if gc.get_count()[0] > _MANY_OBJECTS > gc.get_freeze_count():  # What another pack has frozen stays so.
        gc.collect(0)
        gc.freeze()
        gc.unfreeze()
    gc.enable()


def _wait_for_the_last_user(device: torch.device) -> None:
    """Its launches may still be running on another stream. Waiting also gives a new thread its CUDA context."""
    user = threading.get_ident(), torch.cuda.current_stream(device)
    if (last := _last_users.get(device)) != user:
        user[1].wait_stream((last or user)[1])
        _last_users[device] = user
