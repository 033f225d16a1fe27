"""The OneFlow engine: a recorded graph becomes a chain of shared `flow.nn.Graph`s, with the weights as inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...graph.spec import spec
from ..base import Engine, Executable, Runner, Unsupported
from ..derived import DerivedWeights
from . import cache, edge, runtime, support
from .lowering import Lowering
from .mixing import WrongFramework, describe, kind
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
        """The bytes that all of the process's graphs may hold on one device, or None for the default."""

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return support.refusal(device, dtype)

    def compile(self, graph: fx.Graph) -> Executable:
        parts = segments(graph)
        for part in parts:
            Lowering(part.graph)  # A missing converter should be found before memory is spent on other parts.
        if any(0 in spec(node).shape for node in graph.nodes if "spec" in node.meta):
            raise Unsupported("OneFlow cannot run a graph with an empty tensor")
        device = next(spec(node).device for node in graph.nodes if "spec" in node.meta)
        budget = cache.default_budget(device) if self.budget is None else self.budget
        with runtime.lock:
            flow, before = runtime.load(), len(cache.graphs)
            try:
                links = [(part, cache.graphs.get(flow, part.graph, device, budget)) for part in parts]
            finally:
                self.counters.graphs_built += len(cache.graphs) - before
        return Chain(flow, graph, links, self.counters)


class Chain(Executable):
    def __init__(
        self, flow: Any, graph: fx.Graph, links: list[tuple[Segment, StaticGraph]], counters: Counters
    ) -> None:
        self._flow, self._links, self._counters = flow, links, counters
        nodes = list(graph.nodes)
        self._placeholders = [node for node in nodes if node.op == "placeholder"]
        self._outputs: list[fx.Node] = list(nodes[-1].args[0])

    def bind(self, derived: DerivedWeights) -> Runner:
        """Nothing is derived from the weights: every call reads their current values."""
        return self._run

    def _run(self, activations: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = {node: x for node, x in zip(self._placeholders, (*activations, *weights), strict=True) if node.users}
        for node, tensor in given.items():
            if not isinstance(tensor, torch.Tensor):
                raise WrongFramework(f"{describe(node)} is handed a {kind(tensor)}, not a torch tensor")
        with runtime.lock:
            try:
                return self._launch(given)
            finally:
                # Also after Ctrl-C, the caller may change its tensors as soon as it has control.
                edge.wait_for_flow(self._flow)

    def _launch(self, given: dict[fx.Node, torch.Tensor]) -> list[torch.Tensor]:
        values = {node: edge.to_flow(self._flow, tensor) for node, tensor in given.items()}
        for number, (part, graph) in enumerate(self._links):
            if number:
                edge.wait_for_flow(self._flow)
            values.update(zip(part.outputs, graph([values[node] for node in part.inputs]), strict=True))
            self._counters.graph_calls += 1
        return [edge.to_torch(self._flow, values[node]) for node in self._outputs]
