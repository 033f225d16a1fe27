"""On a full card ComfyUI takes our graphs back after every run. A run too brief to repay new ones is left to stock."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..graph.fallback import Reason
from .memory import OnediffGraphs

_STEPS_THAT_REPAY_GRAPHS = 16

reason: ContextVar[Reason | None] = ContextVar("reason", default=None)
"""Holds for the ControlNets of the run too."""


@contextmanager
def sampling(memory: OnediffGraphs, steps: int, *, exempt: bool) -> Iterator[None]:
    brief = memory.pressed and steps < _STEPS_THAT_REPAY_GRAPHS and not exempt
    memory.pressed = False
    short = Reason(f"VRAM is short, and fewer than {_STEPS_THAT_REPAY_GRAPHS} steps do not repay new graphs")
    token = reason.set(short if brief else None)
    try:
        yield
    finally:
        reason.reset(token)
