"""What a graph costs to launch and to hold, which decides whether it is captured."""

from dataclasses import dataclass

from torch import fx

from ...graph.edit import is_call
from ...graph.spec import spec

_VIEWS = (
    "getitem __getitem__ reshape view permute transpose movedim flatten unsqueeze squeeze chunk split expand".split()
)
_CUBLAS_SCRATCH = 40 << 20

# A replay copies its inputs and outputs. It pays when the launches that it saves would take longer than that.
_FEWEST_LAUNCHES = 3
_BYTES_WORTH_A_LAUNCH = 8 << 20


@dataclass(frozen=True)
class Plan:
    launches: int
    edges: int
    """Bytes of activations in and out."""
    temporaries: int

    @property
    def worth_capturing(self) -> bool:
        return self.launches >= _FEWEST_LAUNCHES and self.edges <= self.launches * _BYTES_WORTH_A_LAUNCH


def plan(graph: fx.Graph) -> Plan:
    nodes = list(graph.nodes)
    work = [node for node in nodes if node.op == "call_function" and not is_call(node, *_VIEWS)]
    activations = [node for node in nodes if node.op == "placeholder" and "weight" not in node.meta]
    largest = max((spec(node).nbytes for node in work if "spec" in node.meta), default=0)
    return Plan(
        launches=len(work) + 2 * sum(is_call(node, "norm_groups") for node in work),
        edges=sum(spec(node).nbytes for node in (*activations, *nodes[-1].all_input_nodes)),
        temporaries=4 * largest + _CUBLAS_SCRATCH,
    )
