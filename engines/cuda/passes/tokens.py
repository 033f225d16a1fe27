"""Fusions in transformer layers."""

import math
import operator
from collections import defaultdict
from typing import Any

from torch import fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, is_weight, replace, replace_all
from ....graph.spec import spec
from .. import constants, fused
from ..kernels.attention import MAX_HEAD_DIM
from .patterns import same_shape, same_type, terms

_LARGEST_MERGED = 3 << 20
"""The largest weight, in elements, that is merged with others. A larger GEMM fills the GPU by itself."""


def fuse_layer_norms(graph: fx.Graph) -> None:
    for node in calls(graph, "layer_norm"):
        x, shape, gamma, beta, eps = arguments(node, "input", "normalized_shape", weight=None, bias=None, eps=1e-5)
        if len(shape) != 1 or not same_type(node, x, gamma, beta):
            continue
        operands = terms(x) if is_call(x, "add") and is_weight(gamma) and is_weight(beta) else []
        if operands and same_shape(x, *operands[0]):
            replace_all([x, node], fused.norm_rows, *operands[0], gamma, beta, eps)
        else:
            replace(node, operator.getitem, insert(node, fused.norm_rows, x, None, gamma, beta, eps), 1)


def fuse_geglu(graph: fx.Graph) -> None:
    for node in calls(graph, "mul"):
        for value, activation in terms(node):
            if (x := _halved(value, activation)) is None:
                continue
            gemm = arguments(x, "input", "weight", bias=None) if is_private(x, "linear") else None
            if gemm and same_type(node, *gemm):
                replace(node, fused.linear_geglu, *gemm)
            else:
                replace(node, fused.geglu, x)
            break


def _halved(value: fx.Node, activation: fx.Node) -> Any:
    """Returns `x` if `value` is the first half of `x` and `activation` is the exact GELU of its second half."""
    if not (is_private(value, "getitem") and is_private(activation, "gelu")):
        return None
    gate, approximate = arguments(activation, "input", approximate="none")
    halves = value.args[0]
    if approximate != "none" or not is_private(gate, "getitem") or not is_call(halves, "chunk"):
        return None
    x, count, dim = arguments(halves, "input", "chunks", dim=0)
    in_order = value.args == (halves, 0) and gate.args == (halves, 1)
    return x if in_order and count == 2 and dim in (-1, len(spec(x).shape) - 1) and same_shape(value, gate) else None


def merge_projections(graph: fx.Graph) -> None:
    """Groups the projections of one input: Q, K and V, or the keys and values of all cross-attention layers."""
    groups: dict[fx.Node, list[tuple[fx.Node, fx.Node]]] = defaultdict(list)
    for node in calls(graph, "linear"):
        x, weight, bias = arguments(node, "input", "weight", bias=None)
        if bias is None and is_weight(weight) and len(spec(weight).shape) == 2 and same_type(node, x, weight):
            groups[x] += [(node, weight)] * (math.prod(spec(weight).shape) <= _LARGEST_MERGED)
    for members in groups.values():
        if len(members) < 2:
            continue
        nodes, weights = zip(*members, strict=True)
        x = arguments(nodes[0], "input")[0]  # An earlier merge may have replaced the group's input.
        if x.op == "placeholder" and same_shape(*weights):
            replace_all(nodes, fused.grouped_linear, x, insert(nodes[0], constants.address_table, *weights), *weights)
        elif not any(user.op == "output" for node in nodes for user in node.users):
            replace_all(nodes, fused.linears, x, *weights)


def fuse_attention(graph: fx.Graph) -> None:
    for node in calls(graph, "scaled_dot_product_attention"):
        q, k, v, mask, _, causal, scale = arguments(
            node, "query", "key", "value", attn_mask=None, dropout_p=0.0, is_causal=False, scale=None
        )
        if causal or not same_type(node, q, k, v) or any(len(spec(tensor).shape) != 4 for tensor in (q, k, v)):
            continue
        if spec(q).shape[3] > MAX_HEAD_DIM:
            if mask is None:
                replace(node, fused.wide_attention, q, k, v, scale)
        elif mask is None or spec(mask).shape[1:-1] == (1, 1):
            replace(node, fused.attention, q, k, v, scale, mask)
