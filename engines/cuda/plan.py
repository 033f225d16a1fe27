"""The cost model that decides whether a graph is captured, from its launch overhead and its memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

from ...graph.edit import arguments, calls, is_call
from ...graph.fallback import Fallback
from ...graph.spec import is_tensor, spec
from ..base import TOO_LARGE, Capturing

_NO_LAUNCH = """getitem __getitem__ reshape view permute transpose movedim flatten unflatten unsqueeze chunk split
    unbind narrow squeeze expand size compute_size""".split()
CUBLAS_SCRATCH = 40 << 20
"""The minimum memory budgeted for a capture, in bytes."""

# A replay copies its inputs and outputs. It pays when the launches that it saves would take longer than that.
_MIN_LAUNCHES = 3
_BYTES_WORTH_A_LAUNCH = 8 << 20
# With more FLOPs than this, even the fastest GPU is still busy when the CPU makes its next launch.
_FLOPS_THAT_HIDE_A_LAUNCH = 30e9
# The guard, the call's key and the views take the CPU about as long as this many launches.
_LAUNCHES_IN_A_CALL = 50
# With larger tensors the GPU has enough to do while the CPU calls the blocks, and a full graph only costs memory.
_LARGEST_IN_A_FULL_GRAPH = 288 << 20


@dataclass(frozen=True)
class Plan:
    capturing: Capturing | None
    max_io_bytes: float
    """The largest total size of the inputs and outputs, in bytes, for which a capture pays off."""
    growth: float
    """Estimated bytes of temporaries per byte of inputs and outputs."""
    is_full_graph: bool = False
    pays: bool = True
    """Whether a capture is worth making at the recorded size."""
    scratch: int = 0
    """The size of the largest weight that the subgraph unpacks or converts, which is independent of the inputs."""

    def temporaries(self, io_bytes: int) -> int:
        return int(self.growth * io_bytes) + self.scratch + CUBLAS_SCRATCH


def linear_flops(graph: fx.Graph) -> int:
    """Returns the FLOPs of the linear layers in a graph that no pass has fused yet."""
    layers = [(spec(node), spec(arguments(node, "input")[0])) for node in calls(graph, "linear")]
    return sum(2 * math.prod(result.shape) * x.shape[-1] for result, x in layers)


def subgraph_plan(graph: fx.Graph, flops: int, capturing: Capturing | None) -> Plan:
    """Plans a subgraph. `flops` is its `linear_flops`, assumed proportional to the size of its inputs and outputs."""
    work = [node for node in graph.nodes if node.op == "call_function" and not is_call(node, *_NO_LAUNCH)]
    launches = len(work) + 2 * sum(is_call(node, "norm_groups") for node in work)
    io_bytes = _io_bytes(graph)
    hidden_from = (launches + _LAUNCHES_IN_A_CALL) * _FLOPS_THAT_HIDE_A_LAUNCH * io_bytes / max(1, flops)
    max_io_bytes = min(launches * _BYTES_WORTH_A_LAUNCH, hidden_from) if launches >= _MIN_LAUNCHES else -1
    scratch = _largest(user for node in calls(graph, "produce_weight") for user in node.users)
    weights = [
        spec(arguments(node, "input", "weight")[1]) for node in calls(graph, "two_level_linear", "two_level_geglu")
    ]
    scratch += max((weight.nbytes for weight in weights if weight.dtype == torch.bfloat16), default=0)
    pays = bool(capturing) and io_bytes <= max_io_bytes
    return Plan(capturing, max_io_bytes, 4 * _largest(work) / io_bytes, pays=pays, scratch=scratch)


def full_graph_plan(graph: fx.Graph, capturing: Capturing | None) -> Plan:
    largest = _largest(graph.nodes)
    if largest > _LARGEST_IN_A_FULL_GRAPH:
        raise Fallback(TOO_LARGE)
    return Plan(capturing, float("inf"), 6 * largest / _io_bytes(graph), is_full_graph=True)


def _io_bytes(graph: fx.Graph) -> int:
    nodes = list(graph.nodes)
    inputs = [node for node in nodes if node.op == "placeholder" and is_tensor(node) and "weight" not in node.meta]
    return max(1, sum(spec(node).nbytes for node in (*inputs, *nodes[-1].all_input_nodes)))


def _largest(nodes: Iterable[fx.Node]) -> int:
    return max((spec(node).nbytes for node in nodes if is_tensor(node) and node.op != "placeholder"), default=0)
