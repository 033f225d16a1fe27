"""Fusions in diffusion transformers: gated residual sums, modulated norms and gated activations."""

import operator
from typing import Any

from torch import Tensor, fx

from ....graph.edit import arguments, calls, insert, is_call, is_private, replace, substitute
from ....graph.spec import spec
from .. import fused
from ..fused import Modulation, Update
from .patterns import rms_norm_of, same_shape, same_type, terms


def fuse_gated_sums(graph: fx.Graph) -> None:
    for node in calls(graph, "add", "addcmul"):
        for x, gate, update in _multiply_adds(node):
            if _is_per_image(gate, node) and same_shape(node, x, update):
                normed = rms_norm_of(update) if len(update.users) == 1 else None
                term = Update(normed[0], gate, *normed[1:]) if normed else Update(update, gate)
                replace(node, operator.getitem, insert(node, fused.modulate, x, term, None), 0)
                break


def fuse_modulated_norms(graph: fx.Graph) -> None:
    for node in calls(graph, "add", "addcmul"):
        for shift, scale, normal in _multiply_adds(node):
            if _is_per_image(shift, node) and _modulate(node, normal, scale, shift):
                break
    for node in calls(graph, "mul"):
        for normal, scale in terms(node):
            if _modulate(node, normal, scale, None):
                break


def fuse_kitchens_norms(graph: fx.Graph) -> None:
    """Rewrites comfy-kitchen's adaLN calls as `modulate`, so that the preceding residual add can be fused too."""
    for node in calls(graph, "adaln", "rms_adaln"):
        x, scale, shift, eps = arguments(node, "x", "scale", "shift", "eps")
        if same_type(node, x, scale, shift) and _is_per_image(scale, node) and _is_per_image(shift, node):
            modulation = Modulation(is_call(node, "adaln"), None, eps, 1.0, scale, shift)
            replace(node, operator.getitem, insert(node, fused.modulate, x, None, modulation), 1)


def _modulate(node: fx.Node, normal: fx.Node, scale: Any, shift: Any) -> bool:
    if not (_is_per_image(scale, node) and same_shape(node, normal) and (norm := _norm(normal))):
        return False
    x, centred, gamma, eps = norm
    modulation = Modulation(centred, gamma, eps, *_without_one(scale), shift)
    replace(node, operator.getitem, insert(node, fused.modulate, x, None, modulation), 1)
    return True


def merge_sums_into_norms(graph: fx.Graph) -> None:
    """Merges a gated residual add into the following norm. That delays the add, so no earlier node may use it."""
    for norm in calls(graph, "modulate"):
        total, update, modulation = norm.args
        if update or not is_call(total, "getitem") or not is_private(summed := total.args[0], "modulate"):
            continue
        order = {node: position for position, node in enumerate(graph.nodes)}
        users = [user for user in total.users if user is not norm]
        if summed.args[2] is None and all(order[user] > order[norm] for user in users):
            norm.args = (*summed.args[:2], modulation)
            substitute(total, insert(norm.next, operator.getitem, norm, 0, like=total))


def fuse_slices(graph: fx.Graph) -> None:
    """Fuses a chain of gated adds or of modulations, each of which writes its own slice of a matrix's rows."""
    for write in calls(graph, "with_part"):
        whole, values, take, _, rows = arguments(write, "whole", "values", "take", "part", index=None)
        is_matrix = take is Tensor.__getitem__ and type(rows) is slice and len(spec(write).shape) == 2
        if not (is_matrix and is_private(values, "add", "addcmul") and same_type(write, values)):
            continue
        for term, vector, part in _multiply_adds(values):
            is_per_channel = spec(vector).shape == spec(write).shape[1:]
            if is_per_channel and (call := _with_slice(whole, rows, term, vector, part)):
                replace(write, fused.modulate_slices, *call)
                break


def _with_slice(whole: Any, rows: slice, term: fx.Node, vector: fx.Node, part: fx.Node) -> tuple[Any, Any] | None:
    """Returns `modulate_slices` arguments that extend the chain in `whole` by `rows = term + vector * part`."""
    views = [user for user in whole.users if is_private(user, "__getitem__") and user.args[1] == rows]
    is_spent = len(views) == 1 and len(whole.users) == 2
    chain: Any = whole.args if is_spent and is_call(whole, "modulate_slices") else (whole, [])
    x, earlier = chain
    modulated = earlier[0][2] if earlier else None
    if term in views and same_shape(term, part):
        link = rows, Update(part, vector), None
        return (whole, [link]) if modulated else (x, [*earlier, link])
    norm = [x, *modulated[:3]] if modulated else _norm(whole)
    if not (norm and is_spent and part in views and same_shape(term, vector)):
        return None
    x, centred, gamma, eps = norm
    return x, [*earlier, (rows, None, Modulation(centred, gamma, eps, *_without_one(vector), term))]


def fuse_activations(graph: fx.Graph) -> None:
    for node in calls(graph, "mul"):
        for activation, factor in terms(node):
            if (kind := _kind(activation)) and len(spec(node).shape) in (2, 3) and same_shape(node, activation, factor):
                replace(node, fused.activate, None, activation.all_input_nodes[0], kind, factor)
                break
    for node in calls(graph, "cat"):
        parts, axis = arguments(node, "tensors", dim=0)
        if len(parts) == 2 and len(spec(node).shape) == 3 and axis in (2, -1) and same_type(node, *parts):
            if kind := _kind(parts[1]):
                replace(node, fused.activate, parts[0], parts[1].all_input_nodes[0], kind, None)
            elif is_private(parts[1], "activate") and parts[1].args[0] is None:
                replace(node, fused.activate, parts[0], *parts[1].args[1:])


def _kind(node: fx.Node) -> str | None:
    if is_private(node, "gelu") and arguments(node, "input", approximate="none")[1] == "tanh":
        return "gelu"
    return "silu" if is_private(node, "silu") else None


def _multiply_adds(node: fx.Node) -> list[tuple[Any, Any, Any]]:
    """Returns every (a, b, c) for which `node` is a + b * c."""
    if is_call(node, "addcmul"):
        operands: Any = node.args
        plain = not node.kwargs and len(operands) == 3 and same_type(node, *operands)
        return [operands, (operands[0], operands[2], operands[1])] if plain else []
    return [(a, b, c) for a, product in terms(node) if is_private(product, "mul") for b, c in terms(product)]


def _without_one(scale: fx.Node) -> tuple[float, fx.Node]:
    sources = scale.all_input_nodes
    is_sum = is_call(scale, "add", "__radd__") and not scale.kwargs and len(sources) == 1 and 1 in scale.args
    return (1.0, sources[0]) if is_sum and same_type(scale, *sources) else (0.0, scale)


def _is_per_image(vector: fx.Node, tokens: fx.Node) -> bool:
    """Returns whether `vector` has one value per image and channel, which is broadcast over `tokens`."""
    shape, full = spec(vector).shape, spec(tokens).shape
    return len(shape) == len(full) > 2 and shape[-1] == full[-1] and set(shape[1:-1]) == {1}


def _norm(node: fx.Node) -> list[Any] | None:
    """Returns [input, centred, gamma, eps] if `node` is a norm that `Modulation` can express, else None."""
    if normed := rms_norm_of(node):
        return [normed[0], False, *normed[1:]]
    if is_call(node, "layer_norm"):
        x, shape, gamma, beta, eps = arguments(node, "input", "normalized_shape", weight=None, bias=None, eps=1e-5)
        if len(shape) == 1 and beta is None and same_type(node, x, gamma or x):
            return [x, True, gamma, eps]
    return None
