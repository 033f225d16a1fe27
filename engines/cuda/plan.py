"""What a graph costs to launch and to hold, which decides whether it is captured."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import fx

from ...graph.edit import is_call
from ...graph.spec import spec

_VIEWS = "getitem __getitem__ reshape view permute transpose movedim flatten unsqueeze chunk split expand".split()
_CUBLAS_SCRATCH = 40 << 20

# A replay copies its inputs and outputs. It pays when the launches that it saves would take longer than that.
_FEWEST_LAUNCHES = 3
_BYTES_WORTH_A_LAUNCH = 8 << 20
# By its third call, a block has usually become part of a full graph and needs none of its own.
_CAPTURE_ON_CALL = 3
# With larger tensors the GPU has enough to do while the host calls the blocks, and a full graph only costs memory.
_LARGEST_IN_A_FULL_GRAPH = 96 << 20


@dataclass(frozen=True)
class Plan:
    capture_on_call: int | None
    edges: int
    """Bytes of activations in and out."""
    temporaries: int
    only_captured: bool = False


def piece_plan(graph: fx.Graph, *, capture: bool) -> Plan:
    work = [node for node in graph.nodes if node.op == "call_function" and not is_call(node, *_VIEWS)]
    launches, edges = len(work) + 2 * sum(is_call(node, "norm_groups") for node in work), _edges(graph)
    worth = capture and launches >= _FEWEST_LAUNCHES and edges <= launches * _BYTES_WORTH_A_LAUNCH
    return Plan(_CAPTURE_ON_CALL if worth else None, edges, 4 * _largest(work) + _CUBLAS_SCRATCH)


def full_graph_plan(graph: fx.Graph) -> Plan | None:
    largest = _largest(graph.nodes)
    if largest > _LARGEST_IN_A_FULL_GRAPH:
        return None
    return Plan(1, _edges(graph), 6 * largest + _CUBLAS_SCRATCH, only_captured=True)


def _edges(graph: fx.Graph) -> int:
    nodes = list(graph.nodes)
    activations = [node for node in nodes if node.op == "placeholder" and "weight" not in node.meta]
    return sum(spec(node).nbytes for node in (*activations, *nodes[-1].all_input_nodes))


def _largest(nodes: Iterable[fx.Node]) -> int:
    return max((spec(node).nbytes for node in nodes if "spec" in node.meta and node.op != "placeholder"), default=0)
