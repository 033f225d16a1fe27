"""A whole model call as one graph: the replays of its blocks, and the containers' few operations between them.

Calling each block costs the host a fraction of a millisecond, and the GPU idles for as long after every sync. A full
graph launches the same kernels, so the result is the same to the bit. It goes through the cycle in `block.py`, with
running block by block in the place of eager code.
"""

import logging
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..graph.fallback import Fallback, Reason
from ..graph.program import Break
from ..graph.recorder import Recorder
from ..graph.tree import flatten
from .block import CacheEntry, DeployableBlock
from .call import Call
from .context import Context
from .guards.guard import Guard, check_circumstances
from .guards.structure import describe
from .journal import Journal
from .lru import LRU
from .proxy import Deployment, proxy_of
from .recording import Recording, Replay
from .report import Report

log = logging.getLogger("onediff_comfy")

MAX_FULL_GRAPHS = 8
_LONGEST_PAUSE = 128


class ModelCall(Call):
    """A model call with no opaque patch. Its `run` calls `module`, a proxy, and leaves the arguments as they are."""

    build_proxy: Callable[..., nn.Module]

    def use_stock_layout(self) -> None:
        """The blocks take any layout."""


class Entry(CacheEntry):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[tuple[DeployableBlock, Replay]] = []
        self.report = Report("", "")
        """What the blocks reported in the recorded call, which each replay reports again."""
        self.version: Hashable = None


class FullGraph(DeployableBlock):
    def __init__(self, root: nn.Module, context: Context) -> None:
        super().__init__(_detached(root), context, "full graph")
        self._attributes = describe(root)
        self._entries: LRU[Entry] = LRU(MAX_FULL_GRAPHS, Entry)
        self._resets = context.resets
        self._failures = self._pause = 0
        self._run_version: Hashable = None

    def run_model(self, call: ModelCall) -> Any:
        if self._run_version != self.context.version:
            self._run_version, self._failures, self._pause = self.context.version, 0, 0
            self._keeps_state = False
        if self._resets != self.context.resets:
            self._forget()
        self._pause = max(0, self._pause - 1)
        if not self._pause:
            try:
                return self.run(call)
            except Fallback as fallback:
                self._report_fallback(fallback.reason)
        call.module = call.build_proxy()
        return call.finish(call.run(_no_breaks, None))

    def _guarded(self, call: Call) -> tuple[Guard, list[Tensor]]:
        """Checks only the addresses. The rest of the guard runs after the launch, while the GPU is busy."""
        guard = self._guard
        weights = guard.weights_in_place() if guard and self._entries[call.key].recordings else None
        if guard is None or weights is None or check_circumstances(call.tensors, [], guard):
            return super()._guarded(call)
        return guard, weights

    def _entry(self, call: Call, guard: Guard) -> CacheEntry:
        entry = self._entries[call.key]
        # A failed attempt is retried after a pause, because its cause may be temporary.
        if entry.reason or not all(call.meets(recording.assumptions) for recording in entry.recordings):
            entry.reason, entry.recordings = None, []
        return entry

    def _forget(self) -> None:
        self._resets = self.context.resets
        self._replays.clear()
        self._entries.clear()

    def _lay_out(self, call: Any) -> None:
        call.module = call.build_proxy()

    def _watch(self, call: Any, recorder: Recorder, journal: Journal) -> Any:
        context, entry = self.context, self._entries[call.key]
        report, entry.report, entry.parts = context.report, Report(context.report.model, context.report.engine), []

        def include(block: DeployableBlock, replay: Replay, inputs: list[Tensor], outcome: Any) -> None:
            if any(isinstance(step, Break) for step in replay.recording.program.steps):
                recorder.fall_back(Reason("a block has a graph break"))
            recorder.include(_as_operation(block, replay), inputs, flatten(outcome)[1])
            entry.parts.append((block, replay))

        def unwatched(block: DeployableBlock, *args: Any, **kwargs: Any) -> Any:
            with recorder.paused():
                return block.forward(*args, **kwargs)

        context.report, context.on_replay, entry.version = entry.report, include, context.version
        try:
            call.module = call.build_proxy(lambda path, block: partial(unwatched, block))
            outcome = super()._watch(call, recorder, journal)
        finally:
            context.report, context.on_replay = report, None
            report.add(entry.report)
        if entry.report.reasons or not context.engine.full_graphs:
            recorder.fall_back(Reason("a block fell back, or VRAM is short"))
        entry.report.joined, entry.report.recordings = 1, 0
        return outcome

    def _compiler(self) -> Any:
        return self.context.engine.compile_full_graph

    def _replay(
        self, recording: Recording, call: Any, inputs: list[Tensor], weights: list[Tensor], journal: Journal
    ) -> Any:
        entry, version = self._entries[call.key], self.context.version
        holds = (version is not None and version == entry.version) or all(b.catch_up() for b, _ in entry.parts)
        outcome = super()._replay(recording, call, inputs, weights, journal) if holds else None
        # A replay has no side effects, so a stale result is simply dropped.
        if not (holds and self.catch_up() and describe(call.root) == self._attributes):
            self._forget()
            self.module, self._guard, self._attributes = _detached(call.root), None, describe(call.root)
            raise Fallback("the model has changed")
        entry.version, self._failures = version, 0
        return outcome

    def _count_build(self, call: Call, recording: Recording, outcome: Any) -> Any:
        self.report.notes.update(self.context.engine.take_notes())
        return outcome

    def _count(self, call: Call, recording: Recording, outcome: Any) -> Any:
        self.report.add(self._entries[call.key].report)
        return self._count_build(call, recording, outcome)

    def _report_fallback(self, reason: Reason) -> None:
        log.debug("The %s runs block by block because %s", self.report.model, reason)
        self._pause, self._failures = min(4**self._failures, _LONGEST_PAUSE), self._failures + 1


_full_graphs: weakref.WeakKeyDictionary[Deployment, FullGraph] = weakref.WeakKeyDictionary()


def run(deployment: Deployment, call: ModelCall) -> Any:
    """`call.module` is the model."""
    call.root, call.build_proxy = call.module, partial(deployment.proxy, call.module)  # type: ignore[attr-defined]
    if deployment not in _full_graphs:
        _full_graphs[deployment] = FullGraph(call.module, deployment.context)
    return _full_graphs[deployment].run_model(call)


def _as_operation(block: DeployableBlock, replay: Replay) -> Callable[..., list[Tensor]]:
    """Holds both weakly: an fx graph lives until the next collection, long after ComfyUI counts the weights as gone."""
    weak_block, weak_replay = weakref.proxy(block), weakref.proxy(replay)

    def replay_block(*inputs: Tensor) -> list[Tensor]:
        return flatten(weak_replay(inputs, weak_block.weights(), _no_breaks, recorded_layout=False))[1]

    return replay_block


def _no_breaks(site: Hashable, arguments: Any) -> Any:
    raise LookupError(f"a full graph has no graph break at {site}")


def _detached(root: nn.Module) -> nn.Module:
    """The root's class, children and weights, in an object that does not keep the root alive."""
    copy = proxy_of(root, root.forward)
    for name, value in list(vars(copy).items()):
        if value is root or isinstance(value, MethodType):
            del vars(copy)[name]
    return copy
