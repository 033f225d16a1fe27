"""Keeps a model's Python calls away from the edge of a chunk of the interpreter's frame stack.

Since 3.11, CPython keeps frames in chunks of 16 KiB, and gives a chunk back to the system when its first frame returns.
If a model's layers lie across that edge, each of their calls maps and unmaps memory, and a step takes up to a third
longer. Whether they do depends on the frames above them, so even a wrapper that only passes a call on can cause it.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SLOTS = 1 << 14
"""A chunk's size is a power of two, so a frame of just over 128 KiB leaves almost as much again to its callees."""


def in_one_chunk(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    def large_frame(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return function(*args, **kwargs)

    large_frame.__code__ = large_frame.__code__.replace(co_stacksize=_SLOTS)
    return functools.wraps(function)(large_frame)
