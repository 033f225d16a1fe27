"""Serialises model calls: all blocks share the engines' buffers and caches, and a call redirects shared modules."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ...graph.fallback import Fallback

_MANY_OBJECTS = 2000
_LOCK_TIMEOUT = 30
"""Seconds to wait for the lock. It is bounded, because the thread that holds it may be waiting for this one."""

_lock = threading.RLock()
_last_users: dict[torch.device, tuple[int, torch.cuda.Stream]] = {}


@contextmanager
def turn(device: torch.device) -> Iterator[None]:
    """Holds the global lock and pauses garbage collection for one model call. Raises `Fallback` on a timeout."""
    if not _lock.acquire(timeout=_LOCK_TIMEOUT):
        raise Fallback(
            "another thread kept the engine busy",
            summary="A node ran several models at the same time, and OneDiff takes one at a time.",
        )
    with ExitStack() as stack:
        stack.callback(_lock.release)
        if gc.isenabled():  # Building makes many objects, and a full collection takes up to a second.
            gc.disable()
            stack.callback(_resume_gc)
        if device.type == "cuda":
            _wait_for_previous_stream(device)
        yield


def _resume_gc() -> None:
    """Re-enables garbage collection. Many new objects would trigger a full one, so they join the oldest generation."""
    if gc.get_count()[0] > _MANY_OBJECTS > gc.get_freeze_count():  # Leave another pack's frozen objects alone.
        gc.collect(0)
        gc.freeze()
        gc.unfreeze()
    gc.enable()


def _wait_for_previous_stream(device: torch.device) -> None:
    """Makes this stream wait for the previous call's stream. That also gives a new thread its CUDA context."""
    user = threading.get_ident(), torch.cuda.current_stream(device)
    if (last := _last_users.get(device)) != user:
        user[1].wait_stream((last or user)[1])
        _last_users[device] = user
