"""The process-wide cache of OneFlow graphs, bounded by a memory budget.

OneFlow cannot free a single graph's memory, only that of all graphs at once. So a full cache is cleared, and a workflow
that exceeds the budget keeps the graphs that fit and falls back for the rest.
"""

import logging
import os
from collections import Counter, deque
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from ...graph.fallback import Fallback
from ...graph.spec import spec
from .edge import flow_dtype, to_flow, transfer_dtype
from .lowering import Lowering, error_summary
from .mixing import describe
from .segments import structure
from .static_graph import PlanFailed, StaticGraph, free_all

log = logging.getLogger("onediff_comfy")

BUDGET_VARIABLE = "ONEDIFF_COMFY_ONEFLOW_BUDGET_GB"
MAX_GRAPHS = 600
"""Each graph takes three threads and three of OneFlow's 4096 CPU streams; running out of those aborts the process."""
RECENT_REQUESTS = 2000
"""A graph counts as in use if it was among this many latest lookups: a few steps of SDXL with SAG and a ControlNet."""
_MAX_RANK = 8
"""The highest rank that a OneFlow graph can transpose. A dry run misses this: an eager transpose is only a view."""


def default_budget(device: torch.device) -> float:
    """Returns the budget in bytes: the environment variable's value, or else a third of the device's memory."""
    if setting := os.environ.get(BUDGET_VARIABLE):
        try:
            if float(setting) >= 0:
                return float(setting) * 2**30
        except ValueError:
            pass
        raise Fallback(
            f"{BUDGET_VARIABLE} must be a number of gigabytes, not {setting!r}",
            summary=f"Set the variable {BUDGET_VARIABLE} to a number of gigabytes, or unset it.",
        )
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / 3
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3


class GraphSpec:
    """The lowering, cache key and device needed to build a graph, or to rebuild it after the cache was cleared."""

    def __init__(self, graph: fx.Graph) -> None:
        specs = [spec(node) for node in graph.nodes if "spec" in node.meta]
        if any(0 in found.shape or len(found.shape) > _MAX_RANK for found in specs):
            raise Fallback(f"OneFlow cannot run a graph with an empty tensor, or one of over {_MAX_RANK} axes")
        self.lowering, self.key, self.device = Lowering(graph), structure(graph), specs[0].device
        self.nbytes = sum(found.nbytes for found in specs) // 2
        """The graph's memory use. It is an underestimate until the graph has been traced."""


class GraphCache:
    def __init__(self) -> None:
        self.builds = 0
        self._graphs: dict[Hashable, StaticGraph] = {}
        self._nbytes: Counter[torch.device] = Counter()
        self._recent: deque[int] = deque(maxlen=RECENT_REQUESTS)
        self._failure: str | None = None

    def nbytes(self, device: torch.device) -> int:
        return self._nbytes[device]

    def get(self, flow: Any, graph_spec: GraphSpec, budget: float) -> StaticGraph:
        try:
            return self._graphs.get(graph_spec.key) or self._build(flow, graph_spec, budget)
        finally:
            self._recent.append(hash(graph_spec.key))

    def clear(self, flow: Any) -> bool:
        """Frees all graphs. Returns False and frees nothing if another pack has graphs, which a reset would destroy."""
        if not free_all(flow):
            return False
        self._graphs.clear()
        self._nbytes.clear()
        return True

    def _build(self, flow: Any, graph_spec: GraphSpec, budget: float) -> StaticGraph:
        if self._failure:
            raise Fallback(
                f"{self._failure}, and can build no more",
                "restart ComfyUI",
                summary="OneFlow has failed. Restart ComfyUI to use it again.",
            )
        while True:
            self._make_room(flow, graph_spec, budget)
            lowering = graph_spec.lowering
            graph = StaticGraph(flow, lowering, [_example_input(flow, node) for node in lowering.placeholders])
            graph_spec.nbytes = graph.nbytes
            if not self._exceeded_limit(graph_spec, budget):
                break
        self._nbytes[graph_spec.device] += graph.nbytes
        try:
            graph.allocate()
        except PlanFailed as failure:
            self._failure = str(failure)
            raise
        self._graphs[graph_spec.key] = graph
        self.builds += 1
        return graph

    def _exceeded_limit(self, graph_spec: GraphSpec, budget: float) -> str | None:
        if self._nbytes[graph_spec.device] + graph_spec.nbytes > budget:
            return f"need more than their memory budget of {budget / 2**30:.3g} GB (raise {BUDGET_VARIABLE})"
        return f"number more than {MAX_GRAPHS}" if len(self._graphs) >= MAX_GRAPHS else None

    def _make_room(self, flow: Any, graph_spec: GraphSpec, budget: float) -> None:
        if exceeded := self._exceeded_limit(graph_spec, budget):
            # If this graph and all cached ones are in use, clearing the cache would thrash on every step.
            all_in_use = set(self._recent).issuperset(map(hash, (graph_spec.key, *self._graphs)))
            if graph_spec.nbytes > budget or all_in_use or not self.clear(flow):
                raise Fallback(
                    f"OneFlow's graphs {exceeded}", summary="OneFlow has used up the memory that it is allowed."
                )
            log.info("OneFlow's graphs would %s, so they were freed and are built again as needed.", exceeded)


def _example_input(flow: Any, placeholder: fx.Node) -> Any:
    shape, _, dtype, device = spec(placeholder)
    try:
        flow_dtype(flow, transfer_dtype(dtype))
    except NotImplementedError as error:
        raise Fallback(f"OneFlow cannot run {describe(placeholder)}: {error_summary(error)}") from None
    return to_flow(flow, torch.zeros(shape, dtype=transfer_dtype(dtype), device=device))


graphs = GraphCache()
