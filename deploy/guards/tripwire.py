"""Stops a block just before it calls untrusted code, which must never receive our placeholders.

While a block is recorded or checked it holds symbolic sizes, and options with stubs in them. Any function that it names
may have been replaced, so each Python call is inspected as it starts. Up to that call only trusted code has run, so the
block can restart on stock's values, and the untrusted code runs once.
"""

import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import torch

from ...graph.callers import Callers, frames_below
from ...graph.sizes import Size
from ...graph.stops import CriticalSection, Stopped, must_defer_stop
from .trust import Trust, package_of

_EXEMPT_PACKAGES = ("importlib", "logging", "warnings")
"""Packages whose callees, such as a pack's log handler, are no part of the block."""

_allowed: ContextVar[Collection[str | None] | None] = ContextVar("allowed", default=())


class Placeholder:
    """Marks an object that a block receives in place of a real argument."""


@contextmanager
def allowing(owners: Collection[str | None] | None = None) -> Iterator[None]:
    """Lets the code of the packs `owners` run. The default allows all code, for a call that is given real values."""
    token = _allowed.set(owners)
    try:
        yield
    finally:
        _allowed.reset(token)


def without_untrusted_code(trust: Trust, section: CriticalSection, function: Callable[[], Any]) -> Any:
    """Calls `function`, and raises `Stopped` at its first call into untrusted code.

    Inside the critical `section`, untrusted code does run, and the stop is deferred.
    """
    harmless: set[str] = set()
    callers, trip, is_unwinding = Callers(trust.owner_of_frame), None, False

    def on_call(frame: FrameType) -> bool:
        """Returns whether the frame's code never needs to be looked at again."""
        nonlocal trip, is_unwinding
        if is_reported := frame.f_code.co_name in section.functions:
            section.on_call(frame)
        if (file := frame.f_code.co_filename) in harmless:
            return not is_reported
        if package_of(frame) in sys.stdlib_module_names or not trust.untrusted(file):
            harmless.update([file] if file[0] != "<" else [])
            return False
        allowed = _allowed.get()
        if allowed is None or is_unwinding or trust.owner_of_frame(frame) in (None, *allowed) or _is_exempt(frame):
            return False
        frames = _frames_from(frame)
        if callers.is_interrupt(frames) or not (reason := callers.untrusted(frames, allowed)):
            return False
        trip = Stopped(reason, callers.bindings)
        if is_unwinding := not section.is_active(frames[1:]):
            raise trip
        return False

    token = must_defer_stop.set(lambda: section.is_active(_frames_from(sys._getframe(1))))
    try:
        with allowing(()), _monitoring(on_call) if hasattr(sys, "monitoring") else _tracing(on_call):
            result = function()
        if trip:  # The stop was deferred, or a bare `except` has swallowed it.
            raise trip
        return result
    finally:
        must_defer_stop.reset(token)
        trip = None  # Its traceback holds this frame.


@contextmanager
def _tracing(on_call: Callable[[FrameType], bool]) -> Iterator[None]:
    def trace(frame: FrameType, event: str, argument: Any) -> None:
        on_call(frame)

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


@contextmanager
def _monitoring(on_call: Callable[[FrameType], bool]) -> Iterator[None]:
    """Reports calls through `sys.monitoring`, since from Python 3.12 on a trace function slows every line down.

    Trusted code is reported once and then disabled.
    """
    monitoring, thread, tool = vars(sys)["monitoring"], threading.get_ident(), _tool()

    def started(code: CodeType, offset: int) -> Any:
        return monitoring.DISABLE if threading.get_ident() == thread and on_call(sys._getframe(1)) else None

    earlier = monitoring.register_callback(tool, monitoring.events.PY_START, started)
    monitoring.set_events(tool, monitoring.events.PY_START)
    try:
        yield
    finally:
        monitoring.register_callback(tool, monitoring.events.PY_START, earlier)
        monitoring.set_events(tool, monitoring.events.PY_START if earlier else 0)


@functools.cache
def _tool() -> int:
    monitoring = vars(sys)["monitoring"]
    tool = next(number for number in (4, 3, 5, 2, 1) if monitoring.get_tool(number) is None)
    monitoring.use_tool_id(tool, "onediff-comfy")
    return tool


def _frames_from(frame: FrameType | None) -> list[FrameType]:
    return frames_below(frame, lambda each: each.f_code is without_untrusted_code.__code__)


def _is_exempt(frame: FrameType) -> bool:
    """Returns whether an untrusted frame may run anyway, under `_EXEMPT_PACKAGES` or as a library given real values.

    ComfyUI and torch call installed libraries too, such as psutil and Triton.
    """
    is_library = "-packages" in frame.f_globals.get("__file__", frame.f_code.co_filename)
    if is_library and not any(map(_holds_a_placeholder, frame.f_locals.values())):
        return True
    return any(package_of(caller) in _EXEMPT_PACKAGES for caller in _frames_from(frame.f_back))


def _holds_a_placeholder(value: Any, depth: int = 2) -> bool:
    kind = type(value)
    if kind in (tuple, list, dict, torch.Size):
        items = value.values() if kind is dict else value
        return depth > 0 and any(_holds_a_placeholder(item, depth - 1) for item in items)
    return kind is Size or issubclass(kind, Placeholder)
