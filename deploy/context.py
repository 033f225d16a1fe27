"""The settings and the state that all blocks of one model share."""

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
    """The host's settings and callbacks for one kind of model."""

    trust: Trust = field(default_factory=lambda: Trust(everything=True))
    call: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Call] = Call
    poll: Callable[[], None] = lambda: None
    """A callback that runs before each block, never inside a capture. It raises to cancel the run."""
    cancellations: tuple[type[BaseException], ...] = ()
    """The exceptions that `poll` raises. A called layer may raise them too, in the middle of a replay."""
    on_build: Callable[[Report], None] = lambda report: None
    channels_last: bool = False
    """Whether the code between blocks accepts channels-last tensors."""
    is_block: Callable[[str, nn.Module], bool] = lambda path, module: False
    is_part: Callable[[nn.Module], bool] = lambda module: False
    """Whether a module inside a block is worth a graph of its own when that block falls back."""
    check_modules: Callable[[Iterable[nn.Module]], Reason | None] = lambda modules: None
    """Returns why a block with these modules must not be recorded, or None. It may read only their attributes."""
    may_restart: bool = False
    """Whether a block's code may be stopped and run again. Symbolic sizes and writes to inputs both require that."""
    ignores_training: Callable[[nn.Module], bool] = lambda module: False
    """Whether a module computes the same whatever its `training` flag says."""
    loader_state: frozenset[str] = frozenset()
    """The attributes in which a loader keeps its own records on the modules. They do not change a result."""
    is_repeated: bool = True
    """Whether a run calls each block often enough to amortise a CUDA graph capture."""
    calls_layers: bool = False
    """Whether a layer that cannot be read is called (see `weights/layer_modes.py`). Otherwise its block falls back."""
    is_quantized: Callable[[nn.Module], bool] = lambda layer: False
    """Whether a layer has its own quantised arithmetic, although its weights are plain tensors."""
    layer_functions: Callable[[], Iterable[tuple[object, str]]] = lambda: ()
    """Returns (owner, name) for each function that takes a layer first and may use its weights without calling it."""
    functions_of: Callable[[nn.Module], Iterable[Callable[..., Any]]] = lambda layer: ()
    """Returns the functions that a layer calls on a loader's behalf, such as weight patches."""
    loader_code: Callable[[nn.Module], Iterable[Callable[..., Any]]] = lambda layer: ()
    """Returns the functions that the loader runs when a called layer fetches its weights. Packs may replace them."""
    critical_section: Callable[[], CriticalSection] = CriticalSection
    weight_dicts: tuple[str, ...] = ()
    """The attributes in which a module may keep a dict of further weights."""


@dataclass
class Context:
    """The mutable state that all blocks of one model share on one engine."""

    engine: Engine
    policy: Policy
    report: Report
    version: Hashable = None
    """A token that changes with each run and each load of the weights. If it is None, no weight copies are kept."""
    source: WeightSource = field(default_factory=WeightSource)
    copies: Copies = field(default_factory=Copies)
    stateful: set[type] = field(default_factory=set)
    """The classes of redirected blocks that were seen to change their own state."""
    forced_called_layers: set[tuple[type, str]] = field(default_factory=set)
    """By block class and path, the layers that are passed to a called layer, and so are called themselves."""
    recorded: Counter[Hashable] = field(default_factory=Counter)
    """How often each structure has been recorded for the present version."""
    unprofitable: set[Hashable] = field(default_factory=set)
    """The block structures whose recording would neither fuse anything nor save launches."""
    resets: int = 0
    """How often a block has dropped its replays. A change invalidates the full graphs, which call those replays."""
    on_replay: Callable[..., None] | None = None
    """A callback that receives each block's replay while a full graph is recorded."""
