"""What the blocks of one model share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..engines.base import Engine
from .call import Call
from .report import Report
from .trust import Stranger, trust_all


@dataclass(frozen=True)
class Policy:
    """What the host knows about its models."""

    stranger: Stranger = trust_all
    call: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Call] = Call
    poll: Callable[[], None] = lambda: None
    """Runs before each block, never inside a capture. It raises to cancel."""
    on_build: Callable[[Report], None] = lambda report: None
    channels_last: bool = False
    """Whether the code between blocks accepts channels-last tensors."""


@dataclass
class Context:
    engine: Engine
    policy: Policy
    report: Report
    version: Hashable = None
    """Changes whenever the weights' values may have; None if nobody can tell."""
