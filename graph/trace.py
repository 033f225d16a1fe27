"""Records a module or function as a single graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from .program import Subgraph
from .recorder import Recorder


def trace(
    function: Callable[..., Any], *tensors: torch.Tensor
) -> tuple[fx.Graph, list[torch.Tensor], list[torch.Tensor]]:
    """Returns the graph of `function(*tensors)`, with the activations and the weights for its placeholders."""
    weights = list(function.state_dict(keep_vars=True).items()) if isinstance(function, torch.nn.Module) else []
    recorder = Recorder(tensors, weights, is_pure=lambda _: True, owner_of=lambda _: None)
    with torch.no_grad():
        recorder.record(lambda: function(*tensors))
    (subgraph,) = recorder.program().steps
    assert isinstance(subgraph, Subgraph)
    return subgraph.graph, [tensors[i] for i in subgraph.inputs], [weights[i][1].detach() for i in subgraph.weights]
