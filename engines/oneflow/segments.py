"""Splits a graph between its layers, so that repeated layers can share one OneFlow graph."""

import re
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import fx

from ...graph.spec import spec
from ...register_comfy.ops import converter_for

_INDEX = re.compile(r"(?:^|\.)\d+\.")
_MIN_LAYER_WEIGHTS = 5
"""The fewest weights for a numbered module to get its own graph. Smaller ones, such as `in_layers.2.`, do not."""


class Segment(NamedTuple):
    graph: fx.Graph
    inputs: list[fx.Node]
    """The nodes of the original graph that correspond to this segment's placeholders."""
    outputs: list[fx.Node]


def segments(graph: fx.Graph) -> list[Segment]:
    layers, live = _layers(graph), _live(graph)
    runs: list[list[fx.Node]] = [[]]
    current = None
    for node in graph.nodes:
        if node.op == "call_function" and node in live:
            layer = next((layers[source] for source in node.all_input_nodes if source in layers), current)
            if current is not None and layer != current:
                runs.append([])
            current = layer
            runs[-1].append(node)
    return [_extract(run, live) for run in runs if run]


def structure(graph: fx.Graph) -> Hashable:
    """Returns a cache key that is equal for graphs that compute the same function on the same input shapes."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def line(node: Any) -> Hashable:
        if node.op == "placeholder":
            return spec(node).shape, spec(node).dtype, spec(node).device
        # `repr` distinguishes 1, 1.0 and True, which compare as equal.
        arguments = repr(fx.node.map_arg((node.args, node.kwargs), lambda source: {"node": numbers[source]}))
        return node.target, converter_for(node.target), arguments

    return tuple(map(line, graph.nodes))


def _layers(graph: fx.Graph) -> dict[fx.Node, str]:
    """Maps each weight to the prefix of the innermost numbered module with enough weights, or to "" if none has."""
    names = {node: node.meta["weight"] for node in graph.nodes if "weight" in node.meta}
    prefixes = {node: [name[: match.end()] for match in _INDEX.finditer(name)] for node, name in names.items()}
    sizes = Counter(prefix for found in prefixes.values() for prefix in found)
    return {
        node: next((prefix for prefix in reversed(found) if sizes[prefix] >= _MIN_LAYER_WEIGHTS), "")
        for node, found in prefixes.items()
    }


def _live(graph: fx.Graph) -> set[fx.Node]:
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or not live.isdisjoint(node.users):
            live.add(node)
    return live


def _extract(run: list[fx.Node], live: set[fx.Node]) -> Segment:
    inside, graph = set(run), fx.Graph()
    inputs = list(dict.fromkeys(source for node in run for source in node.all_input_nodes if source not in inside))
    outputs = [node for node in run if any(user in live and user not in inside for user in node.users)]
    copies = {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["spec"] = spec(node)
    for node in run:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return Segment(graph, inputs, outputs)
