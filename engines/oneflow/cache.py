"""The process's OneFlow graphs. None is ever dropped, because OneFlow would not give its memory back."""

import os
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from ...graph.spec import spec
from ..base import Unsupported
from .edge import carrier, flow_dtype, to_flow
from .lowering import Lowering
from .mixing import describe
from .segments import structure
from .static_graph import PlanFailed, StaticGraph

BUDGET_VARIABLE = "ONEDIFF_COMFY_ONEFLOW_BUDGET_GB"
MAX_GRAPHS = 1200
"""Each graph takes three of OneFlow's 4096 CPU streams, and running out of them aborts the process."""


def default_budget(device: torch.device) -> float:
    """Bytes: the environment's figure, else a third of the device's memory."""
    if setting := os.environ.get(BUDGET_VARIABLE):
        try:
            if float(setting) >= 0:
                return float(setting) * 2**30
        except ValueError:
            pass
        raise Unsupported(f"{BUDGET_VARIABLE} must be a number of gigabytes, not {setting!r}")
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / 3
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3


class GraphCache:
    def __init__(self) -> None:
        self.nbytes: Counter[torch.device] = Counter()
        self._graphs: dict[Hashable, StaticGraph] = {}
        self._failure: str | None = None

    def __len__(self) -> int:
        return len(self._graphs)

    def get(self, flow: Any, graph: fx.Graph, device: torch.device, budget: float) -> StaticGraph:
        key = structure(graph)
        if key not in self._graphs:
            self._graphs[key] = self._build(flow, graph, device, budget)
        return self._graphs[key]

    def _build(self, flow: Any, graph: fx.Graph, device: torch.device, budget: float) -> StaticGraph:
        lowering = Lowering(graph)
        if self._failure:
            raise Unsupported(f"{self._failure}, and can build no more until a restart")
        if len(self) >= MAX_GRAPHS:
            raise Unsupported(f"OneFlow holds its limit of {MAX_GRAPHS} graphs until a restart")
        self._require(sum(spec(node).nbytes for node in graph.nodes if "spec" in node.meta) // 2, device, budget)
        built = StaticGraph(flow, lowering, [_sample(flow, node) for node in lowering.placeholders])
        self._require(built.nbytes, device, budget)
        self.nbytes[device] += built.nbytes
        try:
            built.allocate()
        except PlanFailed as failure:
            self._failure = str(failure)
            raise
        return built

    def _require(self, nbytes: int, device: torch.device, budget: float) -> None:
        if self.nbytes[device] + nbytes > budget:
            raise Unsupported(
                f"OneFlow's graphs would pass their memory budget of {budget / 2**30:.3g} GB "
                f"(restart to empty it, or raise {BUDGET_VARIABLE})"
            )


def _sample(flow: Any, placeholder: fx.Node) -> Any:
    shape, _, dtype, device = spec(placeholder)
    try:
        flow_dtype(flow, carrier(dtype))
    except NotImplementedError as error:
        raise Unsupported(f"OneFlow cannot run {describe(placeholder)}: it lacks {error}") from None
    return to_flow(flow, torch.zeros(shape, dtype=carrier(dtype), device=device))


graphs = GraphCache()
