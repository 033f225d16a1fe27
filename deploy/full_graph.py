"""A whole model call as one graph: the replays of its blocks, and the containers' few operations between them.

Calling each block costs the host a fraction of a millisecond, and the GPU idles for as long after every sync. A full
graph launches the same kernels, so the result is the same to the bit. It goes through the cycle in `block.py`, with
running block by block in the place of eager code. Once it is captured, it is launched first and checked afterwards.
"""

import logging
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..engines.base import TOO_LARGE
from ..graph.addresses import Samples, Storages
from ..graph.bindings import Bindings
from ..graph.fallback import Fallback, Reason
from ..graph.lru import LRU
from ..graph.program import Break
from ..graph.recorder import Recorder
from ..graph.tree import flatten
from .block import Attempt, DeployableBlock
from .cache import CacheEntry
from .call import Call
from .context import Context
from .guards.guard import check_circumstances
from .guards.structure import Describer
from .proxy import Deployment, proxy_of
from .recording import Recording, Replay
from .report import Report

log = logging.getLogger("onediff_comfy")

MAX_FULL_GRAPHS = 24
_LONGEST_PAUSE = 128
_CHANGED = Reason("the model has changed")


class ModelCall(Call):
    """A model call with no opaque patch. Its `run` calls `module`, a proxy, and leaves the arguments as they are."""

    root: nn.Module
    build_proxy: Callable[..., nn.Module]
    found: tuple[Any, Any] = None, None
    """A table of full graphs and this call's entry in it. With a patch in every layer, a key takes long to look up."""


class Entry(CacheEntry):
    """It has at most one recording."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[tuple[DeployableBlock, Replay]] = []
        self.report = Report("", "")
        """What the blocks reported in the recorded call, which each replay reports again."""
        self.load: Hashable = None
        """The load of the model's weights for which its blocks last looked at theirs."""
        self._is_too_large = False

    def make_room(self) -> bool:
        self.recordings.clear()
        return True

    def reason(self, version: Hashable) -> Reason | None:
        return TOO_LARGE if self._is_too_large else None

    def fail(self, reason: Reason, bindings: Bindings, version: Hashable) -> None:
        """Any other cause may be temporary, so the attempt is made again after a pause."""
        self._is_too_large = reason is TOO_LARGE


class FullGraph(DeployableBlock):
    def __init__(self, root: nn.Module, context: Context) -> None:
        super().__init__(_detached(root), context, "full graph")
        self._attributes = self._describe(root)
        self._graphs: LRU[Entry] = LRU(MAX_FULL_GRAPHS, Entry)
        self._checked_keys: LRU[list[bool]] = LRU(MAX_FULL_GRAPHS, list)
        """Not empty for a key whose full graph has been checked at some size."""
        self._resets = context.resets
        self._failures = self._pause = 0
        self._run_version: Hashable = None
        self._storages: Storages | None = None

    def run_model(self, call: ModelCall) -> Any:
        if self._run_version != self.context.version:
            self._run_version, self._failures, self._pause, self._keeps_state = self.context.version, 0, 0, False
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

    def launch(self, call: ModelCall) -> Any:
        """Launches a capture, and runs the guard while the GPU is busy.

        It gives None if there is no capture or a check fails. A replay has no side effects, so it can be dropped.
        """
        entry, weights = self._entry(call), self._weights
        recording = entry.recordings[0] if entry.recordings else None
        replay = recording and self._replays.get(recording)
        if not (recording and replay and weights and self._is_safe_to_launch(entry, replay)):
            return None
        if check_circumstances(call.tensors, [], weights) or not recording.bindings.hold():
            return None
        self.context.policy.poll()
        own = weights.placed() if replay.reads_weights else []
        copies, version = self.context.copies, self.context.version
        (copies.finish_check if copies.are_written_in_mid_run else copies.start_check)(version)
        try:
            outcome = replay([*call.tensors, *call.sizes], own, _no_breaks, recorded_layout=not self._channels_last)
        except Exception:  # The ordinary cycle meets the same fault, and reports it.
            return None
        holds = call.meets(recording.assumptions) and self._holds(call.root) and entry.load == self.load
        if not (copies.finish_check(version) and holds):
            return None
        self._failures = 0
        return call.finish(self._count(call, outcome))

    def _is_safe_to_launch(self, entry: Entry, replay: Replay) -> bool:
        """A capture reads only the memory that it was made on, so it is enough that none of that has been freed."""
        context = self.context
        current = entry.load is not None and entry.load == self.load and context.version == self._run_version
        alive = self._storages and self._storages.are_alive and self._resets == context.resets
        return bool(current and alive and not self._pause) and all(map(context.engine.is_captured, replay.runners))

    def _holds(self, root: nn.Module) -> bool:
        same_code = self._guard and self._guard.holds()
        return bool(same_code) and self._describe(root) == self._attributes and self.weights() is not None

    def _entry(self, call: Any) -> Entry:
        if call.found[0] is not self._graphs:
            call.found = self._graphs, self._graphs[call.key, call.shapes]
        return call.found[1]

    def _entries(self, call: Call) -> Iterator[tuple[CacheEntry, bool]]:
        yield self._entry(call), False

    def copies(self) -> tuple[Samples, dict[int, tuple[Tensor, Tensor]]]:
        """The blocks have them all."""
        return self._derived.samples, {}

    def rewrite_copies(self) -> None:
        pass

    def _describe(self, root: nn.Module) -> Hashable:
        return Describer(self.context.policy.loader_state).attributes(root)

    def _guarded(self, call: Any) -> list[Tensor]:
        entry = self._entry(call)
        was_current = entry.load == self.load
        if (attributes := self._describe(call.root)) != self._attributes:
            self.module, self._attributes, self._guard, self._weights = _detached(call.root), attributes, None, None
        tensors = super()._guarded(call)
        if entry.recordings and was_current and entry is not self._entry(call):
            raise Fallback(_CHANGED)  # A model that changes in mid-run may do so at every step.
        if not (self._storages and self._storages.are_alive):
            self._storages = Storages(tensors)
        return tensors

    def _forget(self) -> None:
        self._resets, self._storages = self.context.resets, None
        self._replays.clear()
        self._graphs = LRU(MAX_FULL_GRAPHS, Entry)

    def _lay_out(self, attempt: Any) -> None:
        attempt.call.module = attempt.call.build_proxy()

    def _watch(self, attempt: Any, recorder: Recorder) -> Any:
        call, context = attempt.call, self.context
        report, own, parts = context.report, Report(context.report.model, context.report.engine), []

        def include(block: DeployableBlock, replay: Replay, inputs: list[Any], outcome: Any) -> None:
            if any(isinstance(step, Break) for step in replay.program.steps):
                recorder.fall_back(Reason("a block has a graph break"))
            tensors = [value for value in inputs if isinstance(value, Tensor)]
            recorder.include(_as_operation(block, replay, inputs[len(tensors) :]), tensors, flatten(outcome)[1])
            recorder.bindings.update(replay.bindings)
            parts.append((block, replay))

        def unwatched(block: DeployableBlock, *args: Any, **kwargs: Any) -> Any:
            with recorder.paused():
                return block.forward(*args, **kwargs)

        context.report, context.on_replay = own, include
        try:
            call.module = call.build_proxy(lambda path, block: partial(unwatched, block))
            with context.engine.recording_full_graph():
                outcome = recorder.watch(lambda: call.run(_no_breaks, recorder))
        finally:
            context.report, context.on_replay = report, None
            report.add(own)
        if own.reasons:
            recorder.fall_back(Reason("a block fell back"))
        entry, own.joined, own.recordings = self._entry(call), 1, 0
        if self._resets != context.resets:  # The other graphs call replays that were dropped just now.
            self._forget()
            self._graphs[call.key, call.shapes] = entry
        entry.parts, entry.report, entry.load = parts, own, self.load
        return outcome

    def _with_stand_ins(self, function: Callable[[], Any]) -> Any:
        """Only the blocks have any, and each guards its own."""
        return function()

    def _compiler(self) -> Any:
        return self.context.engine.compile_full_graph

    def _first_outcome(self, attempt: Attempt, recording: Recording, eager: Any) -> Any:
        """The blocks' own result stands. Only the first size of a key pays for a check of its graph."""
        self._bound(recording)
        if not self._checked_keys[attempt.call.key]:
            self._checked(attempt, recording, eager)
            self._checked_keys[attempt.call.key].append(True)
            self.report.notes.update(self.context.engine.take_notes())
        return eager

    def _replay(self, attempt: Any, recording: Recording, *, on_noise: bool = False) -> Any:
        entry, version = self._entry(attempt.call), self.context.version
        current = entry.load is not None and entry.load == self.load
        if not (current or all(block.weights() is not None for block, _ in entry.parts)):
            self._forget()
            raise Fallback(_CHANGED)
        self.context.copies.finish_check(version)
        outcome = super()._replay(attempt, recording)
        entry.load, self._failures = self.load, 0
        return outcome

    def _count(self, call: Call, outcome: Any) -> Any:
        call.describe(outcome, self.report)
        self.report.add(self._entry(call).report)
        self.report.notes.update(self.context.engine.take_notes())
        return outcome

    def _report_fallback(self, reason: Reason) -> None:
        log.debug("The %s runs block by block because %s", self.report.model, reason)
        self._pause, self._failures = min(4**self._failures, _LONGEST_PAUSE), self._failures + 1


_full_graphs: weakref.WeakKeyDictionary[Deployment, FullGraph] = weakref.WeakKeyDictionary()


def run(deployment: Deployment, call: ModelCall) -> Any:
    """`call.module` is the model."""
    call.root, call.build_proxy = call.module, partial(deployment.proxy, call.module)
    if deployment not in _full_graphs:
        _full_graphs[deployment] = FullGraph(call.module, deployment.context)
    graph = _full_graphs[deployment]
    result = graph.launch(call)
    return graph.run_model(call) if result is None else result


def _as_operation(block: DeployableBlock, replay: Replay, sizes: list[Any]) -> Callable[..., list[Tensor]]:
    """Holds both weakly: an fx graph lives until the next collection, long after ComfyUI counts the weights as gone."""
    weak_block, weak_replay = weakref.proxy(block), weakref.proxy(replay)

    def replay_block(*inputs: Tensor) -> list[Tensor]:
        outcome = weak_replay([*inputs, *sizes], weak_block.placed_weights(), _no_breaks, recorded_layout=False)
        return flatten(outcome)[1]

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
