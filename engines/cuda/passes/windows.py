"""Fuses attention that is written out as two matmuls and a softmax, with a position bias and a mask for each window."""

from typing import Any

import torch
from torch import fx

from ....graph.edit import arguments, calls, insert, is_private, replace
from ....graph.spec import spec
from .. import fused
from .patterns import same_type, terms

_MATMULS = "matmul", "__matmul__"


def fuse_window_attention(graph: fx.Graph) -> None:
    for node in calls(graph, *_MATMULS):
        weights, v = arguments(node, "input", "other")
        if not is_private(weights, "softmax") or len(shape := spec(weights).shape) != 4:
            continue
        scores, axis = arguments(weights, "input", dim=None)
        scores, mask = _without_mask(scores)
        for product, bias in terms(scores) if axis in (-1, 3) and is_private(scores, "add") else ():
            if is_private(product, *_MATMULS) and spec(product).shape == shape == (shape[0], *spec(bias).shape[-3:]):
                q, keys = arguments(product, "input", "other")
                is_shared = spec(bias).shape[:-3] in ((), (1,))
                if is_shared and same_type(node, q, keys, v) and all(len(spec(x).shape) == 4 for x in (q, keys, v)):
                    replace(node, fused.window_attention, q, insert(node, torch.transpose, keys, 2, 3), v, bias, mask)
                break


def _without_mask(scores: fx.Node) -> tuple[Any, fx.Node | None]:
    """Matches `(x.reshape(images, windows, ...) + mask).reshape(x.shape)`, and returns `x` and the mask."""
    total: Any = scores.args[0] if is_private(scores, "reshape") else None
    for split, mask in terms(total) if is_private(total, "add") else ():
        if is_private(split, "reshape") and spec(x := split.all_input_nodes[0]).shape == spec(scores).shape:
            _, windows, *rest = spec(total).shape
            if tuple(rest) == spec(x).shape[1:] and spec(mask).shape == (1, windows, 1, *rest[1:]):
                return x, mask
    return scores, None
