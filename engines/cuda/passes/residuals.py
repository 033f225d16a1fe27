"""Accumulates a linear layer into the residual stream with `addmm_`, which halves the next norm's memory traffic.

`addmm_` cannot add a bias as well. So the stream omits the biases, and each norm adds their running sum as it reads.
The last norm of a chain stores the complete stream again. This runs after the passes that claim linear layers.
"""

import operator
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, is_weight, substitute
from ....graph.spec import spec
from .. import fused
from .patterns import same_type


class _Link(NamedTuple):
    """A norm of the sum of the stream and a linear layer's result."""

    norm: fx.Node
    stream: fx.Node
    layer: fx.Node


def sum_in_epilogues(graph: fx.Graph) -> None:
    by_end: dict[Any, list[_Link]] = {}
    """The chains found so far, keyed by their last norm."""
    for norm in calls(graph, "norm_rows"):
        for stream, layer in permutations(arguments(norm, "input", "residual")):
            if stream is None or stream is layer or not _is_plain_layer(layer, stream):
                continue
            if is_private(stream, "getitem") and stream.args[1] == 0 and stream.args[0] in by_end:
                by_end[norm] = by_end.pop(stream.args[0])
            elif _is_free_at(norm, stream):
                by_end[norm] = []
            else:
                continue
            by_end[norm].append(_Link(norm, stream, layer))
            break
    for chain in by_end.values():
        if len(chain) > 1:
            _rewrite(chain)


def add_linear(stream: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Adds `x @ weight.T` to `stream` in place, or out of place if the add broadcasts at this size."""
    if stream.shape[:-1] != x.shape[:-1] or not stream.is_contiguous():
        return stream + x @ weight.T
    stream.view(-1, len(weight)).addmm_(x.reshape(-1, x.shape[-1]), weight.T)
    return stream


def running_sums(*biases: Tensor) -> tuple[Tensor, ...]:
    return torch.stack(biases).cumsum(0, dtype=torch.float32).to(biases[0].dtype).unbind()


def _is_plain_layer(layer: Any, stream: fx.Node) -> bool:
    if not is_private(layer, "linear"):
        return False
    x, weight, bias = _operands(layer)
    return is_weight(bias) and same_type(stream, x, weight, bias) and len(spec(weight).shape) == 2


def _is_free_at(norm: fx.Node, stream: fx.Node) -> bool:
    """Returns whether `stream` may be overwritten: it is a linear layer's output that only earlier norms read."""
    others = [user for user in stream.users if user is not norm]
    if not (is_call(stream, "linear") and all(is_call(user, "norm_rows") and user < norm for user in others)):
        return False
    return all(part.args[1] == 1 for user in others for part in user.users)  # Their sums may be `stream` itself.


def _rewrite(chain: list[_Link]) -> None:
    sums = insert(chain[0].norm, running_sums, *(_operands(link.layer)[2] for link in chain))
    stream = chain[0].stream
    for position, (norm, _, layer) in enumerate(chain):
        stream = insert(norm, add_linear, stream, *_operands(layer)[:2], like=layer)
        norm.args = (stream, insert(norm, operator.getitem, sums, position), *norm.args[2:])
        norm.graph.erase_node(layer)
    for norm, *_ in chain[:-1]:
        norm.target = fused.norm_biased_rows
        for part in list(norm.users):
            norm.meta["spec"] = spec(part)
            substitute(part, norm)


def _operands(layer: fx.Node) -> list[Any]:
    return arguments(layer, "input", "weight", bias=None)
