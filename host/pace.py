"""Tells whether the GPU has enough to do while the host makes our launches one by one.

If it has not, we are slower than stock. The answers follow from sizes and from the card's rating, and from no timing,
so that a seed always takes the same path. The limits are estimates from a few runs on Hoppers.
"""

import math

import torch
from torch import Tensor, nn

from ..deploy.guards.trust import Trust

_PIXELS = 640
"""Of a latent or a tile, for each multiprocessor."""
_OPERATIONS = 3.5e9
"""Of a layer that is a graph break, for each multiprocessor."""
_VALUES_IN_A_TOKEN = 64
"""Those of a latent, to within a factor of two in the usual models."""
_DATA_CENTRE_CARDS = (9, 10)
"""A multiprocessor of any other generation is rated at less than half their speed."""


def is_small(x: Tensor) -> bool:
    return x.numel() // x.shape[1] < _PIXELS * multiprocessors(x.device)


def waits_for_foreign_layers(network: nn.Module, latent: Tensor, trust: Trust) -> bool:
    """Whether most of its matrices are in another pack's layers, such as GGUF's, too quick for a graph break."""
    weights = [(type(layer), layer._parameters.get("weight")) for layer in network.modules()]
    layers = [(kind, weight.shape) for kind, weight in weights if weight is not None and len(weight.shape) > 1]
    foreign = {kind for kind in dict(layers) if trust.check_classes(kind.__mro__)}
    sizes = [math.prod(shape) for kind, shape in layers if kind in foreign]
    operations = 2 * sum(sizes) * latent.numel() / _VALUES_IN_A_TOKEN
    return 2 * len(sizes) > len(layers) and operations < len(sizes) * _OPERATIONS * multiprocessors(latent.device)


def multiprocessors(device: torch.device) -> float:
    """Counted in a Hopper's."""
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count / (1 if card.major in _DATA_CENTRE_CARDS else 2)
