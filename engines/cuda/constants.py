"""Calls whose arguments are all weights. They are lifted out of the graph, so that their results can be kept."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from ...graph.spec import spec


def channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def stacked(*weights: Tensor) -> Tensor:
    return torch.cat(weights)


def address_table(*weights: Tensor) -> Tensor:
    """Comes from the host, so it can never be made inside a capture."""
    return torch.tensor([weight.data_ptr() for weight in weights], dtype=torch.int64, device=weights[0].device)


_LIFTED: tuple[Callable[..., Tensor], ...] = (channels_last, stacked, address_table)


@dataclass(frozen=True)
class Constant:
    function: Callable[..., Tensor]
    sources: tuple[int, ...]
    key: Hashable
    nbytes: int

    def compute(self, weights: Sequence[Tensor]) -> Tensor:
        return self.function(*[weights[position] for position in self.sources])


def lift(graph: fx.Graph) -> list[Constant]:
    """Turns each such call into a placeholder after the weights."""
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    positions = {node: i for i, node in enumerate(node for node in placeholders if "weight" in node.meta)}
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    constants = []
    lifted = [node for node in graph.nodes if node.target in _LIFTED]
    for node in lifted:
        sources: list[fx.Node] = list(node.args)  # type: ignore[arg-type]
        key = (node.target, *(source.meta["weight"] for source in sources))
        nbytes = 0 if node.target is address_table else sum(spec(source).nbytes for source in sources)
        constants.append(Constant(node.target, tuple(positions[source] for source in sources), key, nbytes))
        with graph.inserting_before(first_call):
            node.replace_all_uses_with(graph.placeholder(node.name + "_kept"))
    for node in lifted:
        graph.erase_node(node)
    return constants
