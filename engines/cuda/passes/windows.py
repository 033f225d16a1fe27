"""Fuses attention that is written out as two matmuls and a softmax, with a position bias and a mask for each window."""

from typing import Any

import torch
from torch import fx

from ....graph.edit import arguments, calls, insert, is_private, replace
from ....graph.spec import spec
from .. import fused
from ..kernels.window_attention import MAX_HEAD_DIM
from .patterns import terms

_MATMULS = "matmul", "__matmul__"


def fuse_window_attention(graph: fx.Graph) -> None:
    for node in calls(graph, *_MATMULS):
        weights, v = arguments(node, "input", "other")
        if not is_private(weights, "softmax") or len(shape := spec(weights).shape) != 4:
            continue
        scores, axis = arguments(weights, "input", dim=None)
        scores, mask = _without_mask(scores)
        for gemm, bias in terms(scores) if axis in (-1, 3) and is_private(scores, "add") else ():
            if is_private(gemm, *_MATMULS) and spec(gemm).shape == shape and _is_shared(bias, shape):
                q, transposed_k = arguments(gemm, "input", "other")
                _fuse(node, q, transposed_k, v, bias, mask)
                break


def _is_shared(bias: fx.Node, scores: tuple[int, ...]) -> bool:
    return spec(bias).shape in (scores[1:], (1, *scores[1:]))


def _fuse(node: fx.Node, q: fx.Node, transposed_k: fx.Node, v: fx.Node, bias: fx.Node, mask: fx.Node | None) -> None:
    is_4d = all(len(spec(x).shape) == 4 for x in (q, transposed_k, v))
    if is_4d and spec(node).dtype == torch.float32 and spec(q).shape[3] <= MAX_HEAD_DIM and spec(v).shape[2] % 8 == 0:
        is_scaled = is_private(q, "mul") and type(q.args[-1]) is float and not q.kwargs
        q, scale = (q.all_input_nodes[0], q.args[-1]) if is_scaled else (q, 1.0)
        replace(
            node, fused.window_attention, q, insert(node, torch.transpose, transposed_k, 2, 3), v, scale, bias, mask
        )


def _without_mask(scores: fx.Node) -> tuple[Any, fx.Node | None]:
    """Matches `(x.reshape(images, windows, ...) + mask).reshape(x.shape)`, and returns `x` and the mask."""
    total: Any = scores.args[0] if is_private(scores, "reshape") else None
    for split, mask in terms(total) if is_private(total, "add") else ():
        if is_private(split, "reshape") and spec(x := split.all_input_nodes[0]).shape == spec(scores).shape:
            _, windows, *rest = spec(total).shape
            if tuple(rest) == spec(x).shape[1:] and spec(mask).shape == (1, windows, 1, *rest[1:]):
                return x, mask
    return scores, None
