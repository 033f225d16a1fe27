"""Records a module or function as a single graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from .program import Piece
from .recorder import Recorder


def trace(
    function: Callable[..., Any], *tensors: torch.Tensor
) -> tuple[fx.Graph, list[torch.Tensor], list[torch.Tensor]]:
    """The graph, with the activations and weights that its placeholders stand for."""
    weights = list(function.state_dict(keep_vars=True).items()) if isinstance(function, torch.nn.Module) else []
    recorder = Recorder(tensors, weights, is_pure=lambda _: True, owner_of=lambda _: None)
    with torch.no_grad():
        recorder.watch(lambda: function(*tensors))
    (piece,) = recorder.program().steps
    assert isinstance(piece, Piece)
    return piece.graph, [tensors[i] for i in piece.inputs], [weights[i][1].detach() for i in piece.weights]
