"""What the blocks of one model share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..engines.base import Engine
from .call import Call
from .guards.trust import Stranger, trust_all
from .lru import LRU
from .report import Report

MAX_FULL_GRAPHS = 8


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
class Seen:
    """One kind of call of the whole model."""

    calls: int = 0
    joined: Any = None


@dataclass
class Context:
    engine: Engine
    policy: Policy
    report: Report
    version: Hashable = None
    """Changes whenever the weights' values may have; None if nobody can tell."""
    full_graphs: LRU[Seen] = field(default_factory=lambda: LRU(MAX_FULL_GRAPHS, Seen))
    """Emptied whenever a block changes, because joined graphs read what the blocks keep."""
    on_replay: Callable[..., None] | None = None
    """Is told of each block's replay while the model is being joined."""
