"""Joins the replays of a model's blocks, and the conductor's few operations between them, into one graph.

Calling each block costs the host a fraction of a millisecond, and the GPU idles for as long after every sync. A call
that comes again, and in which no Python is needed between the launches, is therefore recorded as a whole. It launches
the same kernels as before, so the result is the same to the bit.
"""

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..engines.derived import DerivedWeights
from ..graph.program import Break
from ..graph.recorder import Recorder
from ..graph.tree import flatten
from ..register_comfy.pure_ops import is_pure
from .block import DeployableBlock
from .call import KeyedCall
from .guards.check import check
from .guards.guard import Guard, ambient_objection
from .guards.structure import describe
from .proxy import Deployment, proxy_of
from .recording import Recording, Replay
from .report import Report

log = logging.getLogger("onediff_comfy")

_TRIES, _THEN_EVERY = (2, 16), 128
"""The calls on which a join is tried. What spoils one may pass."""


class ModelCall(KeyedCall, ABC):
    """A call of a model with no opaque patch in it."""

    @abstractmethod
    def run_on(self, proxy: nn.Module) -> Any:
        """Runs the model's forward on `proxy`, leaves the arguments as they are, and gives the outcome."""


@dataclass
class Joined:
    replay: Replay
    guard: Guard
    attributes: Hashable
    parts: list[tuple[DeployableBlock, Replay]]
    report: Report
    version: Hashable


def run(deployment: Deployment, root: nn.Module, call: ModelCall) -> Any:
    seen = deployment.context.full_graphs[call.key]
    calls, joined = seen.calls, seen.joined
    if joined and call.meets(joined.replay.recording.assumptions):
        if (outcome := _replay(deployment, joined, root, call)) is not None:
            return call.finish(outcome)
        seen.joined = joined = None
        calls = 0
    if not joined and (calls + 1 in _TRIES or (calls + 1) % _THEN_EVERY == 0):
        outcome, joined = _record(deployment, root, call)
    else:
        outcome = call.run_on(deployment.proxy(root))
    if seen is deployment.context.full_graphs[call.key]:
        seen.calls, seen.joined = calls + 1, joined
    else:  # A block had changed, and all was forgotten.
        deployment.context.full_graphs[call.key].calls = 1
    return call.finish(outcome)


def _replay(deployment: Deployment, joined: Joined, root: nn.Module, call: ModelCall) -> Any:
    """None if the graph no longer holds."""
    context = deployment.context
    context.policy.poll()
    weights = joined.guard.weights_in_place()
    if weights is None or ambient_objection(call.tensors, [], joined.guard):
        return None
    try:
        if context.version is None or context.version != joined.version:
            if not all(block.catch_up() for block, _ in joined.parts):
                return None
            joined.version = context.version
        outcome = joined.replay(call.tensors, weights, _no_breaks, recorded_layout=False)
    except Exception:
        log.debug("A joined graph failed", exc_info=True)
        return None
    # The rest of the guard runs while the GPU does. A replay has no side effects, so a stale one is simply dropped.
    if joined.guard.weights(context.version) is None or describe(root) != joined.attributes:
        return None
    context.report.notes.update(context.engine.take_notes())
    context.report.add(joined.report)
    return outcome


def _record(deployment: Deployment, root: nn.Module, call: ModelCall) -> tuple[Any, Joined | None]:
    context = deployment.context
    guard = Guard(_detached(root), context.policy.stranger)
    weights = guard.weights_in_place() or []
    if guard.objection or ambient_objection(call.tensors, weights, guard):
        return call.run_on(deployment.proxy(root)), None

    recorder = Recorder(call.tensors, list(zip(guard.names, weights, strict=True)), is_pure, context.policy.stranger)
    parts: list[tuple[DeployableBlock, Replay]] = []
    report, own = context.report, Report(context.report.model, context.report.engine)

    def include(block: DeployableBlock, replay: Replay, inputs: list[Tensor], outcome: Any) -> None:
        if any(isinstance(step, Break) for step in replay.recording.program.steps):
            recorder.refuse("a block is cut")
        recorder.include(_as_operation(block, replay), inputs, flatten(outcome)[1])
        parts.append((block, replay))

    def unwatched(block: DeployableBlock, *args: Any, **kwargs: Any) -> Any:
        with recorder.paused():
            return block.forward(*args, **kwargs)

    context.report, context.on_replay = own, include
    try:
        proxy = deployment.proxy(root, lambda path, block: partial(unwatched, block))
        outcome = recorder.watch(lambda: call.run_on(proxy))
    finally:
        context.report, context.on_replay = report, None
        report.add(own)
    if own.fallbacks or own.recordings or not context.engine.full_graphs or guard.weights_if_same_state() is None:
        return outcome, None
    try:
        replay = Replay(
            Recording(recorder.program(outcome), context.engine.compile_full_graph, call.assumptions()),
            DerivedWeights(),
        )
        for _ in range(2):  # The first call builds the graph, and the second is its first launch.
            launched = replay(call.tensors, weights, _no_breaks, recorded_layout=False)
        check(launched, outcome, lossy=False)
    except Exception as objection:
        log.debug("The %s runs block by block: %s", report.model, objection)
        return outcome, None
    finally:
        report.notes.update(context.engine.take_notes())  # Or the next run would hear of them.
    own.joined = 1
    return outcome, Joined(replay, guard, describe(root), parts, own, context.version)


def _as_operation(block: DeployableBlock, replay: Replay) -> Callable[..., list[Tensor]]:
    """Holds both weakly: an fx graph lives until the next collection, long after ComfyUI counts the weights as gone."""
    weak_block, weak_replay = weakref.proxy(block), weakref.proxy(replay)

    def replay_block(*inputs: Tensor) -> list[Tensor]:
        return flatten(weak_replay(inputs, weak_block.weights(), _no_breaks, recorded_layout=False))[1]

    return replay_block


def _no_breaks(site: Hashable, arguments: Any) -> Any:
    raise LookupError(f"a joined graph has no cut at {site}")


def _detached(root: nn.Module) -> nn.Module:
    """The root's class, children and weights, in an object that does not keep the root alive."""
    copy = proxy_of(root, root.forward)
    for name, value in list(vars(copy).items()):
        if value is root or isinstance(value, MethodType):
            del vars(copy)[name]
    return copy
