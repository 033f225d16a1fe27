"""What the blocks of one model share."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..engines.base import Engine
from ..graph.fallback import Reason
from ..graph.stops import CriticalSection
from .call import Call
from .guards.trust import Trust
from .report import Report
from .weights.copies import Copies
from .weights.source import WeightSource


@dataclass(frozen=True)
class Policy:
    """What the host knows about its models."""

    trust: Trust = field(default_factory=lambda: Trust(everything=True))
    call: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Call] = Call
    poll: Callable[[], None] = lambda: None
    """Runs before each block, never inside a capture. It raises to cancel."""
    cancellations: tuple[type[BaseException], ...] = ()
    """What `poll` raises. A live layer may raise it too, in the middle of a replay."""
    on_build: Callable[[Report], None] = lambda report: None
    channels_last: bool = False
    """Whether the code between blocks accepts channels-last tensors."""
    is_block: Callable[[str, nn.Module], bool] = lambda path, module: False
    is_part: Callable[[nn.Module], bool] = lambda module: False
    """Whether a module inside a block is worth a graph of its own when that block falls back."""
    check_modules: Callable[[Iterable[nn.Module]], Reason | None] = lambda modules: None
    """Why a block with these modules must not be recorded. It may look at their attributes alone."""
    any_size: bool = False
    """Whether the blocks' code may be shown symbolic sizes. It must be able to start again."""
    ignores_training: Callable[[nn.Module], bool] = lambda module: False
    """Whether a module computes the same whatever its `training` flag says."""
    loader_state: frozenset[str] = frozenset()
    """The attributes in which a loader keeps its own records on the modules. They do not change a result."""
    is_repeated: bool = True
    """Whether a run calls each block so often that a capture pays."""
    calls_layers: bool = False
    """Whether a layer that cannot be read is called, as `live.py` describes. Otherwise its block falls back."""
    is_quantized: Callable[[nn.Module], bool] = lambda layer: False
    """Whether a layer computes in a way of its own, although its weights are plain tensors."""
    layer_functions: Callable[[], Iterable[tuple[object, str]]] = lambda: ()
    """The functions that take a layer first and may use its weights without calling it, as owners and names."""
    functions_of: Callable[[nn.Module], Iterable[Callable[..., Any]]] = lambda layer: ()
    """What a layer calls on a loader's behalf, such as the patches of its weights."""
    loader_code: Callable[[nn.Module], Iterable[Callable[..., Any]]] = lambda layer: ()
    """Functions that the loader runs when a called layer fetches its weights. Packs may replace them."""
    critical_section: Callable[[], CriticalSection] = CriticalSection
    weight_dicts: tuple[str, ...] = ()
    """The attributes in which a module may keep a dict of further weights."""


@dataclass
class Context:
    engine: Engine
    policy: Policy
    report: Report
    version: Hashable = None
    """Changes with each run and each load of the weights. Without one, no copy of a weight is kept."""
    source: WeightSource = field(default_factory=WeightSource)
    copies: Copies = field(default_factory=Copies)
    stateful: set[type] = field(default_factory=set)
    """The classes of redirected blocks that were seen to change their own state."""
    passed_layers: set[tuple[type, str]] = field(default_factory=set)
    """By block class and path, the layers that are passed to a called layer, and so are called themselves."""
    recorded: Counter[Hashable] = field(default_factory=Counter)
    """How often each structure has been recorded for the present version."""
    gainless: set[Hashable] = field(default_factory=set)
    """The structures whose recording did not pay."""
    resets: int = 0
    """How often a block has dropped its replays, which a full graph calls."""
    on_replay: Callable[..., None] | None = None
    """Receives each block's replay while a full graph is recorded."""
