"""The OneFlow engine: a recorded graph becomes a chain of shared `flow.nn.Graph`s, with the weights as inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...graph.fallback import Reason
from ..base import BoundGraph, Engine, Executable
from ..derived import DerivedWeights
from . import cache, edge, runtime, support
from .mixing import WrongFramework, describe, type_name
from .segments import Segment, segments
from .static_graph import StaticGraph


@dataclass
class Counters:
    graphs_built: int = 0
    graph_calls: int = 0


class OneFlowEngine(Engine):
    name = "oneflow"

    def __init__(self) -> None:
        self.counters = Counters()
        self.budget: float | None = None
        """The memory limit in bytes for all of the process's graphs on one device, or None for the default."""

    def why_unavailable(self, device: torch.device, dtype: torch.dtype) -> Reason | None:
        return support.why_unavailable(device, dtype)

    def compile(self, graph: fx.Graph) -> Executable:
        parts = [(part, cache.GraphSpec(part.graph)) for part in segments(graph)]
        with runtime.lock:
            flow = runtime.load()
            for _, graph_spec in parts:
                self.graph(flow, graph_spec)
        return SegmentChain(self, flow, graph, parts)

    def graph(self, flow: Any, graph_spec: cache.GraphSpec) -> StaticGraph:
        """Returns the cached graph, and builds it on a miss. The caller must hold `runtime.lock`."""
        budget = cache.default_budget(graph_spec.device) if self.budget is None else self.budget
        before = cache.graphs.builds
        graph = cache.graphs.get(flow, graph_spec, budget)
        self.counters.graphs_built += cache.graphs.builds - before
        return graph


class SegmentChain(Executable):
    """Runs the OneFlow graphs of one recorded graph's segments in order."""

    def __init__(
        self, engine: OneFlowEngine, flow: Any, graph: fx.Graph, parts: list[tuple[Segment, cache.GraphSpec]]
    ) -> None:
        self._engine, self._flow, self._segments = engine, flow, parts
        nodes = list(graph.nodes)
        self._placeholders = [node for node in nodes if node.op == "placeholder"]
        self._outputs: list[fx.Node] = list(nodes[-1].args[0])

    def bind(self, derived: DerivedWeights) -> BoundGraph:
        """Ignores `derived`: this engine caches nothing derived from weights, and reads them on every call."""
        return self._run

    def _run(self, activations: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = {node: x for node, x in zip(self._placeholders, (*activations, *weights), strict=True) if node.users}
        for node, tensor in given.items():
            if not isinstance(tensor, torch.Tensor):
                raise WrongFramework(f"{describe(node)} is handed a {type_name(tensor)}, not a torch tensor")
        with runtime.lock:
            try:
                return self._launch(given)
            finally:
                # OneFlow must finish reading the caller's tensors before we return, even after Ctrl-C.
                edge.wait_for_flow(self._flow)

    def _launch(self, given: dict[fx.Node, torch.Tensor]) -> list[torch.Tensor]:
        values = {node: edge.to_flow(self._flow, tensor) for node, tensor in given.items()}
        for number, (part, graph_spec) in enumerate(self._segments):
            if number:
                edge.wait_for_flow(self._flow)
            graph = self._engine.graph(self._flow, graph_spec)
            values.update(zip(part.outputs, graph([values[node] for node in part.inputs]), strict=True))
            self._engine.counters.graph_calls += 1
        return [edge.to_torch(self._flow, values[node]) for node in self._outputs]
