"""Fuses QK-norm, the concatenation of text and image tokens, and RoPE."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, only_user, replace
from ....graph.effects import name_of
from ....graph.spec import is_tensor, spec
from .. import fused
from ..fused import Heads
from ..kernels.rotate import MAX_HEAD_DIM
from .patterns import rms_norm_of, same_type


def fuse_rotations(graph: fx.Graph) -> None:
    """Fuses RoPE with the per-head norms before it. Without such a norm, comfy-kitchen's RoPE kernel stays."""
    for node, x, rotations in [*_rotated_by_kitchen(graph, "apply_rope"), *_rotated_by_torch(graph)]:
        shape, table = spec(x).shape, spec(rotations).shape
        if len(shape) != 4 or table[3:] != (shape[3] // 2, 2, 2) or not same_type(node, x):
            continue
        axis = 2 if table[1] == 1 else 1
        parts = _parts(x, axis)
        if table[3 - axis] == 1 and table[axis] == shape[axis] and all(part.gamma for part in parts):
            replace(node, fused.join_heads, parts, axis, rotations)


def fuse_other_rotations(graph: fx.Graph) -> None:
    """Fuses comfy-kitchen's RoPE after a norm over all heads, and replaces its fused norm and split-half RoPE."""
    for node, heads, rotations in _rotated_by_kitchen(graph, "apply_rope", "apply_rope_split_half"):
        source: Any = heads.args[0] if is_private(heads, "reshape") and not heads.kwargs else None
        norm = rms_norm_of(source) if is_private(source, "rms_norm") else None
        if norm and _can_rotate(heads, rotations, 0) and spec(source).shape[:-1] == spec(heads).shape[:2]:
            shape = heads.args[1] if len(heads.args) == 2 else heads.args[1:]
            in_halves = "split_half" in name_of((node.all_input_nodes[0] if is_call(node, "getitem") else node).target)
            replace(node, fused.rotate, *norm, shape, rotations, in_halves)
    for node in calls(graph, "rms_rope_split_half"):
        q, k, rotations, q_gamma, k_gamma, eps, count = arguments(
            node, "q", "k", "freqs_cis", "q_scale", k_scale=None, epsilon=1e-6, rot_dim=0
        )
        for user in list(node.users):
            x, gamma = (k, k_gamma or q_gamma) if user.args[1] else (q, q_gamma)
            if _can_rotate(x, rotations, count) and same_type(x, gamma):
                replace(user, fused.rotate, x, gamma, eps, insert(user, Tensor.size, x), rotations, True)


def _can_rotate(x: fx.Node, rotations: fx.Node, count: Any) -> bool:
    """Returns whether the `rotate` kernel supports these shapes. A `count` of 0 means all channels.

    The torch reference is slower than comfy-kitchen, so nothing is fused that the kernel would refuse.
    """
    shape, table = spec(x).shape, spec(rotations).shape
    fits = len(shape) == 4 and len(table) == 6 and shape[3] <= MAX_HEAD_DIM and shape[3] % 8 == table[3] % 8 == 0
    return fits and table[1] == shape[1] and table[2] in (1, shape[2]) and 2 * table[3] == (count or shape[3])


def join_values(graph: fx.Graph) -> None:
    """Concatenates V with `join_heads` too, which gives it the layout of Q and is faster than torch's `cat`."""
    for queries in calls(graph, "join_heads"):
        axis: Any = queries.args[1]
        for values in [other for user in queries.users for other in user.all_input_nodes]:
            if is_call(values, "cat") and len(spec(values).shape) == 4 and len(parts := _parts(values, axis)) > 1:
                replace(values, fused.join_heads, parts, axis, None)


def fuse_head_norms(graph: fx.Graph) -> None:
    """Replaces per-head RMSNorms, for which torch launches one mostly idle thread block per head."""
    for node in calls(graph, "rms_norm"):
        if len(spec(node).shape) == 4 and (norm := rms_norm_of(node)):
            axis = 1 if spec(norm[0]).stride[1] > spec(norm[0]).stride[2] else 2
            replace(node, fused.join_heads, [Heads(*norm)], axis, None)


def _parts(x: fx.Node, axis: int) -> list[Heads]:
    parts = [x]
    if is_call(x, "cat") and (joined := arguments(x, "tensors", dim=0))[1] == axis and same_type(x, *joined[0]):
        parts = joined[0]
    return [Heads(*(rms_norm_of(part) or [part])) for part in parts]


def _rotated_by_kitchen(graph: fx.Graph, *names: str) -> Iterator[tuple[fx.Node, Any, Any]]:
    """Yields (result, input, rotations) for comfy-kitchen's RoPE calls, in their Q-and-K and single-tensor forms."""
    for node in calls(graph, *names, *(name + "1" for name in names)):
        if getattr(node.target, "_qualified_op_name", "").startswith("comfy_kitchen::") and not node.kwargs:
            *inputs, rotations = node.args
            if is_tensor(node):
                yield node, inputs[0], rotations
            else:
                users: Any = list(node.users)
                yield from ((user, inputs[user.args[1]], rotations) for user in users)


def _rotated_by_torch(graph: fx.Graph) -> Iterator[tuple[fx.Node, Any, Any]]:
    """Yields (result, input, rotations) for RoPE that is written in torch.

    The pattern is `addcmul(r[..., 0] * p[..., 0], r[..., 1], p[..., 1])`, where `p` holds the channels in pairs.
    """
    for node in calls(graph, "addcmul"):
        if node.kwargs or not is_private(first := node.args[0], "mul") or len(node.users) != 1:
            continue
        firsts, seconds = [_column(part, 0) for part in first.args], [_column(part, 1) for part in node.args[1:]]
        if firsts != seconds or None in firsts or not is_call(pairs := firsts[1], "reshape"):
            continue
        x, result = pairs.all_input_nodes[0], next(iter(node.users))
        if pairs.args[-3:] != (-1, 1, 2) or spec(pairs).shape[:-3] != spec(x).shape[:-1]:
            continue
        if not is_call(result, "reshape") or spec(result).shape != spec(x).shape:
            continue
        if is_call(x, "to") and spec(x).dtype == torch.float32:
            x = x.all_input_nodes[0]
        if is_call(cast := only_user(result), "type_as") and cast.args[0] is result:
            result = cast
        yield result, x, firsts[0]


def _column(node: Any, index: int) -> Any:
    """Returns `x` if `node` is `x[..., index]`, else None."""
    return node.args[0] if is_call(node, "__getitem__") and node.args[1] == (..., index) else None
