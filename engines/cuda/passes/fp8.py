"""Lossy: runs large GEMMs in fp8, where the preceding kernel can write fp8 at no cost.

Those are the GEMMs after a LayerNorm, whose output has a known bound, and the one after GEGLU, whose kernel records
its absmax. This pass runs after the exact fusions.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, is_weight, replace, substitute
from ....graph.spec import spec
from .. import constants, fused


@dataclass(frozen=True)
class Selection:
    percentage: int
    """The percentage of a block's eligible GEMMs to convert, in order of decreasing arithmetic intensity."""
    density: int
    """The minimum arithmetic intensity, in FLOPs per element read or written."""


def quantize(graph: fx.Graph, selection: Selection) -> int:
    """Converts the selected GEMMs to fp8, and returns how many were converted."""
    densities = {node: _density(node) for node in calls(graph, "linear", "linears", "linear_geglu")}
    eligible = sorted((n for n, d in densities.items() if d and d >= selection.density), key=lambda n: -densities[n])
    chosen = set(eligible[: math.ceil(len(eligible) * selection.percentage / 100)])
    return sum(_convert(node) for node in densities if node in chosen)


def _operands(node: fx.Node) -> tuple[Any, list[Any], Any]:
    """Returns a GEMM node's input, weights and bias."""
    if is_call(node, "linears"):
        return node.args[0], list(node.args[1:]), None
    x, weight, bias = arguments(node, "input", "weight", bias=None)
    return x, [weight], bias


def _density(node: fx.Node) -> float:
    """Returns a GEMM's arithmetic intensity, or 0 if it cannot run in fp8."""
    x, weights, _ = _operands(node)
    if not ((_norm_before(x) or is_private(x, "linear_geglu")) and all(map(is_weight, weights))):
        return 0
    *leading, k = spec(x).shape
    m, n = math.prod(leading), sum(spec(weight).shape[0] for weight in weights)
    if k % 16 or n % 16 or (spec(x).dtype == torch.float32 and spec(x).device.type == "cuda"):
        return 0
    return 2 * m * n * k / (m * k + n * k + m * n)


def _norm_before(x: fx.Node) -> Any:
    if is_private(x, "getitem") and x.args[1] == 1 and is_call(norm := x.args[0], "norm_rows"):
        return norm if is_weight(norm.args[2]) and is_weight(norm.args[3]) else None
    return None


def _convert(node: fx.Node) -> bool:
    x, weights, bias = _operands(node)
    dtype = spec(x).dtype
    if norm := _norm_before(x):
        scale = insert(norm, constants.norm_scale, *norm.args[2:4])
        norm.target, norm.args = fused.norm_rows_fp8, (*norm.args, scale)
    elif is_call(x, "getitem") and is_call(both := x.args[0], "linear_geglu_fp8"):
        pair = insert(node, fused.quantize, x, insert(node, operator.getitem, both, 1))
        x, scale = (insert(node, operator.getitem, pair, index) for index in range(2))
    else:  # The GEGLU before it was not chosen.
        return False
    weight = [insert(node, constant, *weights) for constant in (constants.weight_fp8, constants.weight_scale)]
    if is_call(node, "linear_geglu"):
        replace(node, operator.getitem, insert(node, fused.linear_geglu_fp8, x, scale, *weight, bias), 0)
    elif is_call(node, "linears"):
        gemm = insert(node, fused.linear_fp8, x, scale, *weight, None, dtype)
        substitute(node, insert(node, torch.split, gemm, [spec(each).shape[0] for each in weights], -1))
    else:
        replace(node, fused.linear_fp8, x, scale, *weight, bias, dtype)
    return True
