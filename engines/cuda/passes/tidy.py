"""Removes no-op nodes that would hide a pattern from the other passes."""

import torch
from torch import fx

from ....graph.edit import calls, substitute
from ....graph.spec import spec


def free_layouts(graph: fx.Graph) -> None:
    """No node writes in place, so strides cannot change a value, and each operation may pick its own."""
    for node in calls(graph, "contiguous"):
        substitute(node, node.all_input_nodes[0])
    for node in calls(graph, "view", "view_as"):
        source = node.all_input_nodes[0]
        if spec(source).dtype == spec(node).dtype:
            node.target, node.args, node.kwargs = torch.reshape, (source, spec(node).shape), {}


def drop_unit_factors(graph: fx.Graph) -> None:
    for node in calls(graph, "mul", "div"):
        source = node.all_input_nodes[0]
        if node.args == (source, 1) and not node.kwargs and spec(source).dtype == spec(node).dtype:
            substitute(node, source)
