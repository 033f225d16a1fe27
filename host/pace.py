"""Tells whether the GPU has enough to do while the host makes our launches one by one.

If it has not, we are slower than stock. The answers follow from sizes and from the card's rating, and from no timing,
so that a seed always takes the same path. The limits are estimates from a few runs on Hoppers.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..deploy.discover import outermost
from ..deploy.guards.trust import Trust
from ..register_comfy import gguf

_PIXELS = 640
"""Of a latent or a tile, for each multiprocessor."""
_OPERATIONS = 3.5e9
"""Of a layer that is a graph break, for each multiprocessor."""
_OPERATIONS_BESIDE_A_PATCH = 1e10
"""Of a block with an opaque patch, for each multiprocessor. Such a block of Flux costs a fast CPU about 2 ms."""
_VALUES_IN_A_TOKEN = 64
"""Those of a latent, to within a factor of two in the usual models."""
_DATA_CENTRE_CARDS = (9, 10)
"""A multiprocessor of any other generation is rated at less than half their speed."""


def is_small(x: Tensor) -> bool:
    return x.numel() // x.shape[1] < _PIXELS * multiprocessors(x.device)


def waits_for_foreign_layers(network: nn.Module, latent: Tensor, trust: Trust) -> bool:
    """Whether most of its matrices are in unconverted layers of another pack, too quick for a graph break."""
    layers = _matrices(network)
    foreign = {kind for kind in {type(layer) for layer, _ in layers} if trust.check_classes(kind.__mro__)}
    sizes = [size for layer, size in layers if gguf.refusal(layer) or type(layer) in foreign]
    return 2 * len(sizes) > len(layers) and _is_quick(sum(sizes), latent, len(sizes) * _OPERATIONS)


def waits_for_a_patch(network: nn.Module, latent: Tensor, is_block: Callable[[str, nn.Module], bool]) -> bool:
    """Whether a transformer's blocks are too quick for a graph break in each."""
    blocks = [block for _, block in outermost(network, is_block)]
    values = sum(size for block in blocks for _, size in _matrices(block))
    return _is_quick(values, latent, len(blocks) * _OPERATIONS_BESIDE_A_PATCH)


def _matrices(module: nn.Module) -> list[tuple[nn.Module, int]]:
    """Each layer that has a weight matrix, with its number of values."""
    weights = [(layer, layer._parameters.get("weight")) for layer in module.modules()]
    return [(layer, math.prod(each.shape)) for layer, each in weights if each is not None and len(each.shape) > 1]


def _is_quick(values: int, latent: Tensor, limit: float) -> bool:
    """Whether matrices with that many values give each multiprocessor fewer operations than the limit."""
    return 2 * values * latent.numel() / _VALUES_IN_A_TOKEN < limit * multiprocessors(latent.device)


def multiprocessors(device: torch.device) -> float:
    """Counted in a Hopper's."""
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count / (1 if card.major in _DATA_CENTRE_CARDS else 2)
