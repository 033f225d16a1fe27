"""Groups fp32 3x3 convolutions that feed each other into chains, with the activations and residual sums between them.

It runs before the other fusions, and takes a chain only if the autotuner prefers our kernel for it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ....graph.edit import arguments, calls, is_call, only_user, replace_all
from ....graph.effects import name_of
from ....graph.spec import spec
from .. import fused, tunables
from ..kernels.convolve_chain import PLANE
from .images import convolution, input_of_2x_upsample, rectifier_slope
from .patterns import on_all_axes, same_shape, same_type, terms
from .two_level import Wins

_MIN_CHANNELS = 16
"""The minimum input channels for our kernel. A narrower input, such as an RGB image, is left to cuDNN."""


@dataclass
class _Link:
    layer: fused.ConvLayer
    nodes: list[fx.Node]
    """The nodes that the layer replaces. The last one produces its result."""


def take_chains(graph: fx.Graph, wins: Wins) -> None:
    for first in calls(graph, "conv2d"):
        if first._erased or not _fits(first):
            continue
        x, links = _longest_chain(first)
        inside = {node for link in links for node in link.nodes}
        layers = [link.layer._replace(is_output=not inside.issuperset(link.nodes[-1].users)) for link in links]
        if layers[-1].is_output and wins(tunables.chain([spec(each.weight).shape for each in layers])):
            olds = [link.nodes[-1] for link, layer in zip(links, layers, strict=True) if layer.is_output]
            replace_all(olds, fused.convolve_chain, x, layers, at=-1)


def _fits(node: Any) -> bool:
    if not is_call(node, "conv2d"):
        return False
    x, weight, bias, *geometry = convolution(node)
    is_fp32 = spec(node).dtype == torch.float32 and same_type(node, x, weight, bias or weight)
    is_plain = spec(weight).shape[2:] == (3, 3) and all(on_all_axes(each) == 1 for each in geometry)
    return is_fp32 and is_plain and len(spec(x).shape) == 4 and spec(weight).shape[1] >= _MIN_CHANNELS


def _longest_chain(first: fx.Node) -> tuple[fx.Node, list[_Link]]:
    """Returns the input and the links of the chain that starts at the convolution `first`."""
    source = convolution(first)[0]
    x = (len(source.users) == 1 and input_of_2x_upsample(source)) or source
    results, parts = [x], [x]
    links = [_link(first, x, results)]
    while following := _next_convolution(result := links[-1].nodes[-1], [] if links[-1].layer.upsamples else parts):
        results.append(result)
        link = _link(following, result, results)
        inside = {node for each in (*links, link) for node in each.nodes}
        # The chain runs at its last call, so nothing before that may need one of its results.
        if any(user < link.nodes[-1] for each in results[1:] for user in each.users.keys() - inside):
            break
        joins = is_call(link.nodes[0], "cat")
        links[-1].layer, parts = links[-1].layer._replace(joins=joins), [*parts, result] if joins else [result]
        links.append(link)
    return x, links


def _next_convolution(result: fx.Node, parts: list[fx.Node]) -> fx.Node | None:
    """Returns a convolution that reads `result`: as it is, upsampled, or concatenated to the `parts`."""
    is_aligned = all(spec(part).shape[1] % PLANE == 0 for part in (*parts, result))
    for user in result.users:
        is_dense = is_call(user, "cat") and parts and is_aligned and _joined(user) == [*parts, result]
        is_between = len(user.users) == 1 and (is_dense or input_of_2x_upsample(user) is result)
        reader, source = (only_user(user), user) if is_between else (user, result)
        if _fits(reader) and convolution(reader)[0] is source:
            return reader
    return None


def _joined(node: fx.Node) -> list[fx.Node]:
    parts, axis = arguments(node, "tensors", dim=0)
    return list(parts) if axis == 1 else []


def _link(node: fx.Node, previous: fx.Node, results: list[fx.Node]) -> _Link:
    """Describes the convolution `node`, which reads `previous`. Its residuals must be among the chain's `results`."""
    source, weight, bias, *_ = convolution(node)
    nodes = [node] if source is previous else [source, node]
    layer = fused.ConvLayer(is_call(nodes[0], "interpolate"), weight, bias)
    if (user := only_user(node)) and (activation := _activation(user, node)):
        layer = layer._replace(**activation)
        nodes.append(user)
    while len(layer.residuals) < 2 and spec(node).shape[1] % 4 == 0 and (user := only_user(nodes[-1])):
        is_scaled = is_call(user, "mul") and type(user.args[-1]) is float and not user.kwargs
        gain, term, total = (user.args[-1], user, only_user(user)) if is_scaled else (1.0, nodes[-1], user)
        other: Any = is_call(total, "add") and dict(terms(total)).get(term)
        taken = [results[index] for _, index in layer.residuals]
        if other not in results or other in taken or not same_shape(node, other):
            break
        layer = layer._replace(residuals=(*layer.residuals, (gain, results.index(other))))
        nodes += [term, total] if is_scaled else [total]
    return _Link(layer, nodes)


def _activation(node: fx.Node, x: fx.Node) -> dict[str, Any]:
    """Returns the fields of `ConvLayer` that describe `node` as an activation of `x`, or none."""
    if (slope := rectifier_slope(node)) is not None:
        return {"slope": slope}
    if is_call(node, "prelu") and node.args[0] is x and same_type(node, slope := arguments(node, "input", "weight")[1]):
        return {"slope": slope}
    is_exact_gelu = is_call(node, "gelu") and node.kwargs.get("approximate", "none") == "none"
    return {"activation": name_of(node.target)} if is_exact_gelu or is_call(node, "silu", "mish") else {}
