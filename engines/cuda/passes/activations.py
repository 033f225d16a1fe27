"""Runs an activation in place on a linear layer's output. Holding both would set the block's peak memory."""

from typing import Any

import torch
from torch import Tensor, fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, replace
from ....graph.spec import spec
from .. import fused
from .writes import last_reads

_LAYERS = ("linear", "two_level_linear")


def activate_in_place(graph: fx.Graph) -> None:
    for node in calls(graph, "activate"):
        before, x, _, factor = arguments(node, "before", "x", "kind", "factor")
        layer, (whole, channels) = next(iter(node.users), None), _channels(x)
        if not (is_private(node, "activate") and is_call(whole, *_LAYERS) and is_call(layer, *_LAYERS)):
            continue
        operands = arguments(layer, "input", "weight", bias=None)
        start, (source, gate) = channels.stop - spec(node).shape[-1], _channels(factor or x)
        is_apart = source is whole and (gate.start >= channels.stop or gate.stop <= start)
        reads = {x, factor} if is_apart else {x}
        if start >= 0 and operands[0] is node and before not in reads and last_reads(whole, node) == reads:
            node.args += (insert(node, Tensor.narrow, whole, -1, start, channels.stop - start),)
            if is_call(layer, "linear"):
                replace(layer, fused.linear_on_rows, *operands)


def _channels(part: Any) -> tuple[fx.Node, range]:
    """Returns the tensor that `part` was split from along the last axis, and the range of its channels there."""
    shape, parts = spec(part).shape, part.args[0] if is_call(part, "getitem") else None
    if is_call(parts, "chunk", "split") and len(parts.all_input_nodes) == 1:
        source, _, axis = arguments(parts, "input", size=None, dim=0)
        if axis in (-1, len(shape) - 1):
            split: Any = parts.target
            views = split(torch.empty(spec(source).shape, device="meta"), *parts.args[1:], **parts.kwargs)
            whole, outer = _channels(source)
            return whole, outer[views[part.args[1]].storage_offset() :][: shape[-1]]
    return part, range(shape[-1])
