"""Calls whose arguments are all weights. They are lifted out of the graph, so that their results can be kept."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ...graph.spec import Spec, spec
from .fused import FP8, fp8_scale


def channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def stacked(*weights: Tensor) -> Tensor:
    return torch.cat(weights)


def address_table(*weights: Tensor) -> Tensor:
    """Comes from the host, so it can never be made inside a capture."""
    return torch.tensor([weight.data_ptr() for weight in weights], dtype=torch.int64, device=weights[0].device)


def weight_scale(*weights: Tensor) -> Tensor:
    return fp8_scale(torch.stack([torch.linalg.vector_norm(weight, math.inf) for weight in weights]).amax())


def weight_fp8(*weights: Tensor) -> Tensor:
    return (torch.cat(weights).float() / weight_scale(*weights)).to(FP8)


def norm_scale(gamma: Tensor, beta: Tensor) -> Tensor:
    """No normalised value exceeds the root of the width, so this scale needs no calibration and never clips."""
    return fp8_scale((gamma.float().abs() * len(gamma) ** 0.5 + beta.abs()).amax())


_NBYTES: dict[Any, Callable[[list[Spec]], int]] = {
    channels_last: lambda sources: sources[0].nbytes,
    stacked: lambda sources: sum(source.nbytes for source in sources),
    weight_fp8: lambda sources: sum(math.prod(source.shape) for source in sources),
    weight_scale: lambda sources: 4,
    norm_scale: lambda sources: 4,
    address_table: lambda sources: 0,  # It is always kept, and it does not depend on the weights' values.
}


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
    lifted = [node for node in graph.nodes if node.target in _NBYTES]
    for node in lifted:
        sources: list[fx.Node] = list(node.args)  # type: ignore[arg-type]
        key = (node.target, *(source.meta["weight"] for source in sources))
        nbytes = _NBYTES[node.target]([spec(source) for source in sources])
        constants.append(Constant(node.target, tuple(positions[source] for source in sources), key, nbytes))
        with graph.inserting_before(first_call):
            node.replace_all_uses_with(graph.placeholder(node.name + "_kept"))
    for node in lifted:
        graph.erase_node(node)
    return constants
