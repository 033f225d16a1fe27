"""Keeps a model's Python frames away from a chunk boundary of CPython's frame stack.

Since 3.11, CPython allocates frames in 16 KiB chunks, and unmaps a chunk when its first frame returns. If a model's
layer calls straddle a boundary, each call maps and unmaps memory, and a step takes up to a third longer. Whether they
do depends on the callers' frames, so even a pass-through wrapper can cause it.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SLOTS = 1 << 14
"""The padding frame's stack slots. Chunk sizes are powers of two, so just over 128 KiB leaves as much for callees."""


def in_one_chunk(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wraps `function` in a frame so large that CPython allocates a new chunk, with space for all its callees."""

    def large_frame(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return function(*args, **kwargs)

    large_frame.__code__ = large_frame.__code__.replace(co_stacksize=_SLOTS)
    return functools.wraps(function)(large_frame)
