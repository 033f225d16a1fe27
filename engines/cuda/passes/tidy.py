"""Removes no-op nodes that would hide a pattern from the other passes."""

import torch
import torch.nn.functional as F
from torch import fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, replace, substitute
from ....graph.spec import spec
from ....graph.tape import compute_size
from .patterns import rms_norm_of

_KEEP_THE_SHAPE = ("with_part", "rms_norm", "layer_norm", "add_bias")


def free_layouts(graph: fx.Graph) -> None:
    """Drops layout constraints. No node writes in place, so strides cannot change a value.

    Token inputs are still made contiguous once, because otherwise each kernel that reads them would do it.
    """
    for node in calls(graph, "contiguous"):
        if (source := node.all_input_nodes[0]).op != "placeholder" or len(spec(node).shape) != 3:
            substitute(node, source)
    for node in calls(graph, "view", "view_as"):
        if not node.kwargs and not isinstance(node.args[-1], torch.dtype):
            node.target = torch.Tensor.reshape if is_call(node, "view") else torch.Tensor.reshape_as


def take_sizes_early(graph: fx.Graph) -> None:
    """Moves `size` calls to earlier tensors. Such a call is a second user, which would block a fusion."""
    for node in calls(graph, "size"):
        while is_call(source := node.args[0], *_KEEP_THE_SHAPE) and source.args and len(source.users) > 1:
            node.args = (source.args[0], *node.args[1:])
        if is_call(source, "cat") and len(source.users) > 1 and len(spec(source).shape) == 5:
            (parts, joined), axis = arguments(source, "tensors", dim=0), node.args[1]
            sizes = [insert(node, torch.Tensor.size, part, axis) for part in parts[: None if axis == joined % 5 else 1]]
            substitute(node, insert(node, compute_size, _sum, *sizes))


def _sum(*sizes: int) -> int:
    return sum(sizes)


def drop_neutral_operands(graph: fx.Graph) -> None:
    for node in calls(graph, "mul", "div", "add"):
        source, neutral = node.all_input_nodes[0], 0 if is_call(node, "add") else 1
        if node.args == (source, neutral) and not node.kwargs and spec(source).dtype == spec(node).dtype:
            substitute(node, source)


def drop_copies(graph: fx.Graph) -> None:
    """Removes no-op copies. The clone of an intermediate stays, because it may let a larger tensor be freed."""
    for node in calls(graph, "clone", "repeat"):
        source = node.all_input_nodes[0]
        clones_an_input = is_call(node, "clone") and source.op == "placeholder"
        repeats_once = is_call(node, "repeat") and node.args[1:] == (1,) * len(spec(source).shape)
        if clones_an_input or repeats_once:
            substitute(node, source)


def narrow_norms(graph: fx.Graph) -> None:
    """Removes the casts to fp32 and back around an RMSNorm, because all its kernels accumulate in fp32."""
    for node in calls(graph, "to", "type_as"):
        if not (is_private(norm := node.args[0], "rms_norm") and (parts := rms_norm_of(norm))):
            continue
        wide, gamma, eps = parts
        if is_call(wide, "float", "to") and spec(wide).dtype == torch.float32:
            x, dtype = wide.all_input_nodes[0], spec(node).dtype
            if spec(x).dtype == dtype:
                narrow = insert(node, torch.Tensor.to, gamma, dtype)
                narrow.meta["spec"] = spec(gamma)._replace(dtype=dtype)
                replace(node, F.rms_norm, x, arguments(norm, "input", "normalized_shape")[1], narrow, eps)
