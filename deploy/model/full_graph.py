"""Captures a whole model call as one graph: its blocks' replays, and the containers' few operations between them.

Calling each block costs the CPU a fraction of a millisecond, and the GPU idles for as long after every sync. A full
graph launches the same kernels, so the result is bitwise identical. It is bound and recorded as a block is, and
checked against running block by block once for each call signature.
Once it is captured, it is launched first and its guards are checked afterwards.
Building one costs more than it saves in a short run, so that waits until its size comes back in a later run.
"""

import logging
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ...engines.base import TOO_LARGE
from ...graph.addresses import Storages
from ...graph.bindings import Bindings
from ...graph.ephemerons import EphemeronTable
from ...graph.fallback import Fallback, Reason
from ...graph.lru import LRU
from ...graph.recorder import Recorder
from ...graph.tree import flatten
from ..call import Call
from ..context import Context
from ..cycle.binding import Binding
from ..cycle.block import DeployableBlock
from ..cycle.cache import CacheEntry
from ..cycle.recording import Recording
from ..guards.check import check
from ..guards.guard import check_call_conditions
from ..guards.structure import Describer
from ..report import Report
from .proxy import Deployment, proxy_of

log = logging.getLogger("onediff_comfy")

MAX_FULL_GRAPHS = 24
_CALLS_IN_A_LONG_RUN = 128
"""The number of calls at one size after which a single run amortises a full graph."""
_CHANGED = Reason("the model has changed")


@dataclass
class _Graph(CacheEntry):
    """The full graph for one call signature and input shape. Like a block's, a failure lapses with the run.

    It has at most one recording, and is closed for good if its tensors are too large.
    """

    blocks: list[Binding] = field(default_factory=list)
    report: Report = field(default_factory=lambda: Report("", ""))
    """The blocks' report from the recorded call, which each replay adds again."""
    load: Hashable = None
    """The model's `Binding.load` at which the blocks' weights were last validated."""


class FullGraphs:
    """One model's cache of full graphs, by call signature and input shape."""

    def __init__(self, context: Context) -> None:
        self._context, self._binding = context, Binding(nn.Module(), context)
        self._attributes: Hashable = None
        self._graphs: LRU[_Graph] = LRU(MAX_FULL_GRAPHS, _Graph)
        self._checked_sizes: LRU[set[Hashable]] = LRU(MAX_FULL_GRAPHS, set)
        self._early_calls: LRU[list[Hashable]] = LRU(4 * MAX_FULL_GRAPHS, list)
        """For each key and size, the version of each call that ran before its full graph was due."""
        self._resets = context.resets
        self._version: Hashable = None
        self._storages: Storages | None = None

    def run(self, call: Call, build_proxy: Callable[..., nn.Module]) -> Any:
        """Runs the model `call.module` as a full graph if possible, and otherwise block by block on a proxy."""
        self._drop_what_is_stale()
        is_new_run, self._version = self._version != self._context.version, self._context.version
        if is_new_run:
            self._binding.keeps_state = False
        self._context.policy.poll()
        graph = self._graphs[call.key, call.shapes] if self._is_due(call) else None
        if graph and not (graph.is_closed or graph.reason(self._version)):
            try:
                outcome = None if is_new_run else self._launch(call, graph)
                return call.finish(self._replay_or_record(call, graph, build_proxy) if outcome is None else outcome)
            except Fallback as fallback:
                self._fail(call, fallback.reason)
        call.module = build_proxy()
        return call.finish(call.run(_no_breaks, None))

    def _is_due(self, call: Call) -> bool:
        versions = self._early_calls[call.key, call.shapes]
        if len(versions) >= _CALLS_IN_A_LONG_RUN or (versions and versions[0] != self._version):
            return True
        versions.append(self._version)
        return False

    def _launch(self, call: Call, graph: _Graph) -> Any:
        """Replays the CUDA graph, and checks the guards while the GPU is busy.

        Returns None if there is no capture or a check fails. A replay has no side effects, so it can be discarded. A
        capture reads only the memory that it was made on, so it is safe as long as none of that has been freed.
        """
        context, binding, recording = self._context, self._binding, next(iter(graph.recordings), None)
        replay = recording and binding.replays.get(recording)
        if not (recording and replay and self._storages and self._storages.are_alive and graph.load is not None):
            return None
        is_captured = graph.load == binding.load and all(map(context.engine.is_captured, replay.bound_graphs))
        if not is_captured or check_call_conditions(call.tensors, [], binding.weights):
            return None
        if not recording.bindings.are_current():
            return None
        copies, weights = context.copies, binding.weights.placed() if replay.reads_weights else []
        (copies.finish_check if copies.weights_changed_during_run else copies.start_check)(context.version)
        try:
            outcome = replay([*call.tensors, *call.sizes], weights, _no_breaks, recorded_layout=False)
        except Exception:  # `_replay_or_record` hits the same fault, and reports it.
            return None
        holds = call.meets(recording.assumptions) and self._describe(call.module) == self._attributes
        holds = holds and binding.holds() and graph.load == binding.load
        return self._report_replay(call, graph, outcome) if copies.finish_check(context.version) and holds else None

    def _replay_or_record(self, call: Call, graph: _Graph, build_proxy: Callable[..., nn.Module]) -> Any:
        was_in_use = graph.recordings and graph.load == self._binding.load
        if (attributes := self._describe(call.module)) != self._attributes:
            self._binding.forget()
            self._binding, self._attributes = Binding(_detached(call.module), self._context, is_model=True), attributes
        weights = self._binding.bind(call.tensors)
        if self._binding.layers.by_path:
            raise Fallback("some of its layers are called, and only their blocks know when that can be captured")
        if self._drop_what_is_stale():
            if was_in_use:
                raise Fallback(_CHANGED)  # A model that changes in mid-run may do so at every step.
            graph = self._graphs[call.key, call.shapes]
        if not (self._storages and self._storages.are_alive):
            self._storages = Storages(weights)
        recording = next(iter(graph.recordings), None)
        if not (recording and call.meets(recording.assumptions) and recording.bindings.are_current()):
            return self._record(call, graph, weights, build_proxy)
        try:
            return self._report_replay(call, graph, self._replay(call, graph, recording, weights))
        except Exception as fault:
            graph.recordings = []
            raise Fallback(self._binding.reason_for(fault)) from None

    def _record(self, call: Call, graph: _Graph, weights: list[Any], build_proxy: Callable[..., nn.Module]) -> Any:
        """Records a block-by-block call and returns its outcome. Only a key's first size is checked against it."""
        recorder, graph.recordings = self._binding.recorder(call.tensors, None, may_restart=False), []
        outcome = self._record_eager(call, graph, recorder, build_proxy)
        if self._drop_what_is_stale():
            self._graphs[call.key, call.shapes] = graph
        self._binding.check_state(recorder)
        try:
            compile = self._context.engine.compile_full_graph
            recording = Recording(recorder.program(), compile, call.assumptions(), recorder.bindings)
            self._binding.replay_of(recording)
            graph.load = self._binding.load
            if not self._checked_sizes[call.key]:
                replayed = self._replay(call, graph, recording, weights)
                check(replayed, outcome, call.tensors, lossy=self._context.engine.lossy)
                self._checked_sizes[call.key].add(call.shapes)
                self._context.report.notes.update(self._context.engine.take_notes())
            graph.recordings = [recording]
        except Exception as fault:
            self._fail(call, self._binding.reason_for(fault))
        return outcome

    def _record_eager(
        self, call: Call, graph: _Graph, recorder: Recorder, build_proxy: Callable[..., nn.Module]
    ) -> Any:
        context, report = self._context, self._context.report
        graph.blocks, graph.report = [], Report(report.model, report.engine)

        def include(block: Binding, recording: Recording, inputs: list[Any], outcome: Any) -> None:
            if recording.has_breaks or recording.written:
                recorder.fall_back(Reason("a block has a graph break, or writes to an argument"))
            if any(executable.needs_warm_up for executable in recording.executables):
                recorder.fall_back(Reason("a block calls another library, which only its own capture can try out"))
            tensors = [value for value in inputs if isinstance(value, Tensor)]
            recorder.include(_as_operation(block, recording, inputs[len(tensors) :]), tensors, flatten(outcome)[1])
            recorder.bindings.update(recording.bindings)
            graph.blocks.append(block)

        def unrecorded(block: DeployableBlock, *args: Any, **kwargs: Any) -> Any:
            with recorder.paused():
                return block.forward(*args, **kwargs)

        context.report, context.on_replay = graph.report, include
        try:
            call.module = build_proxy(lambda path, block: partial(unrecorded, block))
            with context.engine.uncaptured():
                outcome = recorder.record(lambda: call.run(_no_breaks, recorder))
        finally:
            context.report, context.on_replay = report, None
            report.add(graph.report)
        if graph.report.reasons:
            recorder.fall_back(Reason("a block fell back"))
        graph.report.joined, graph.report.recordings = 1, 0
        return outcome

    def _replay(self, call: Call, graph: _Graph, recording: Recording, weights: list[Any]) -> Any:
        is_current = graph.load is not None and graph.load == self._binding.load
        if not (is_current or all(block.current_weights() is not None for block in graph.blocks)):
            self._binding.forget()
            raise Fallback(_CHANGED)
        self._context.copies.finish_check(self._context.version)
        graph.load, replay = self._binding.load, self._binding.replay_of(recording)
        return replay([*call.tensors, *call.sizes], weights, _no_breaks, recorded_layout=False)

    def _report_replay(self, call: Call, graph: _Graph, outcome: Any) -> Any:
        report = self._context.report
        call.describe(outcome, report)
        report.add(graph.report)
        report.notes.update(self._context.engine.take_notes())
        return outcome

    def _drop_what_is_stale(self) -> bool:
        """Drops all full graphs if a block has dropped the replays that they call. Returns whether it did."""
        if is_stale := self._resets != self._context.resets:
            self._resets, self._storages = self._context.resets, None
            self._binding.replays.clear()
            self._graphs.clear()
        return is_stale

    def _describe(self, root: nn.Module) -> Hashable:
        return Describer(self._context.policy.loader_state).attributes(root)

    def _fail(self, call: Call, reason: Reason) -> None:
        log.debug("The %s runs block by block because %s", self._context.report.model, reason)
        graph = self._graphs[call.key, call.shapes]
        graph.is_closed = reason is TOO_LARGE
        graph.fail(reason, Bindings(), self._version)


_full_graphs: EphemeronTable[FullGraphs] = EphemeronTable()
"""The full graphs of each `Deployment`."""


def run(deployment: Deployment, call: Call) -> Any:
    """Runs a model call through its full graphs. The model must have no opaque patch and mutate no argument."""
    if deployment not in _full_graphs:
        _full_graphs[deployment] = FullGraphs(deployment.context)
    return _full_graphs[deployment].run(call, partial(deployment.proxy, call.module))


def _as_operation(block: Binding, recording: Recording, sizes: list[Any]) -> Callable[..., list[Tensor]]:
    """Wraps a block's replay as one graph operation.

    The references are weak, because an fx graph lives until the next garbage collection, long after ComfyUI counts the
    weights as freed.
    """
    weak_block, weak_replay = weakref.proxy(block), weakref.proxy(block.replay_of(recording))

    def replay_block(*inputs: Tensor) -> list[Tensor]:
        outcome = weak_replay([*inputs, *sizes], weak_block.weights.placed(), _no_breaks, recorded_layout=False)
        return flatten(outcome)[1]

    return replay_block


def _no_breaks(site: Hashable, arguments: Any) -> Any:
    raise LookupError(f"a full graph has no graph break at {site}")


def _detached(root: nn.Module) -> nn.Module:
    """Returns a shallow copy of `root`, with its class, children and weights, that does not keep `root` alive."""
    copy = proxy_of(root, root.forward)
    for name, value in list(vars(copy).items()):
        if value is root or isinstance(value, MethodType):
            del vars(copy)[name]
    return copy
