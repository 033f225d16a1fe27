"""Constant folding: calls whose arguments are all weights are lifted out of the graph, to cache their results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...graph.spec import Spec, spec
from ..derived import Recipe
from .fused import FP8, fp8_scale


def channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)


def quarters(weight: Tensor) -> Tensor:
    """Returns the four stacked 2x2 kernels that are equivalent to a 3x3 kernel on a 2x nearest-upsampled image.

    Along one axis, the taps a, b, c become a, b + c for an even pixel and a + b, c for an odd one.
    """
    outputs, inputs = weight.shape[:2]
    sums = F.avg_pool2d(weight, 2, stride=1, padding=1, divisor_override=1).reshape(outputs, inputs, 2, 2, 2, 2)
    return sums.permute(3, 5, 0, 2, 4, 1).reshape(4 * outputs, 2, 2, inputs).permute(0, 3, 1, 2)


def address_table(*weights: Tensor) -> Tensor:
    """Returns the weights' addresses as a device tensor. This copies from the CPU, so it must not be captured."""
    return torch.tensor([weight.data_ptr() for weight in weights], dtype=torch.int64, device=weights[0].device)


def weight_scale(*weights: Tensor) -> Tensor:
    return fp8_scale(torch.stack([torch.linalg.vector_norm(weight, math.inf) for weight in weights]).amax())


def weight_fp8(*weights: Tensor) -> Tensor:
    return (torch.cat(weights).float() / weight_scale(*weights)).to(FP8)


def norm_scale(gamma: Tensor, beta: Tensor) -> Tensor:
    """Returns a static fp8 scale for a LayerNorm's output.

    No normalised value exceeds sqrt(hidden size), so the scale needs no calibration and never clips.
    """
    return fp8_scale((gamma.float().abs() * len(gamma) ** 0.5 + beta.abs()).amax())


_NBYTES: dict[Any, Callable[[list[Spec]], int]] = {
    channels_last: lambda sources: sources[0].nbytes,
    quarters: lambda sources: sources[0].nbytes * 16 // 9,
    weight_fp8: lambda sources: sum(math.prod(source.shape) for source in sources),
    weight_scale: lambda sources: 4,
    norm_scale: lambda sources: 4,
    address_table: lambda sources: 0,  # A result of size 0 is always cached.
}


@dataclass(frozen=True)
class FoldedCall:
    """A lifted call: its recipe, the positions of its arguments among the weights, and the size of its result."""

    recipe: Recipe
    positions: tuple[int, ...]
    nbytes: int

    def sources(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [weights[position] for position in self.positions]


def lift(graph: fx.Graph) -> list[FoldedCall]:
    """Replaces each foldable call with a placeholder after the weights, and returns the calls in that order."""
    placeholders = [node for node in graph.nodes if node.op == "placeholder"]
    positions = {node: i for i, node in enumerate(node for node in placeholders if "weight" in node.meta)}
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    constants = []
    lifted = [node for node in graph.nodes if node.target in _NBYTES]
    for node in lifted:
        function: Any = node.target
        sources: Any = node.args
        recipe = Recipe(function, tuple(source.meta["weight"] for source in sources), function is not address_table)
        nbytes = _NBYTES[function]([spec(source) for source in sources])
        constants.append(FoldedCall(recipe, tuple(positions[source] for source in sources), nbytes))
        with graph.inserting_before(first_call):
            node.replace_all_uses_with(graph.placeholder(node.name + "_kept"))
    for node in lifted:
        graph.erase_node(node)
    return constants
