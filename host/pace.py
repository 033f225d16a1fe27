"""Predicts whether the GPU has enough work to hide the CPU time of our eager launches and graph breaks.

Otherwise we are slower than stock. The predictions use sizes and the card's rating and never a timing, so that a
seed always takes the same path. The thresholds are estimates from a few runs on Hopper, and are per Hopper SM.
"""

import math
from collections.abc import Callable, Collection
from types import CodeType, FunctionType

import torch
from torch import Tensor, nn

from ..deploy.guards.trust import Trust
from ..deploy.model.discover import outermost

_TOKENS = 160
"""Minimum tokens per SM for a diffusion model to gain without CUDA graphs."""
_TILE_PIXELS = 640
"""Minimum pixels per SM for an upscaler's tile to gain."""
_LAYER_FLOPS = 3.5e9
"""Minimum FLOPs per SM for a layer to hide its own graph break."""
_PATCHED_BLOCK_FLOPS = 1e10
"""Minimum FLOPs per SM for a block to hide an opaque patch. Such a block of Flux costs a fast CPU about 2 ms."""
_DATA_CENTRE_CARDS = (9, 10)
"""Major compute capabilities whose SMs count in full. Any other SM is rated at less than half their speed."""


def has_few_tokens(tokens: float, device: torch.device) -> bool:
    return tokens < _TOKENS * effective_sms(device)


def is_small(tile: Tensor) -> bool:
    return tile.numel() // tile.shape[1] < _TILE_PIXELS * effective_sms(tile.device)


def waits_for_foreign_layers(
    network: nn.Module, tokens: float, device: torch.device, trust: Trust, unconverted: Collection[nn.Module]
) -> bool:
    """Returns whether most of the network's GEMMs are in another pack's layers and too short to hide a graph break.

    `unconverted` are the GGUF layers that run as Python although their class is vouched for.
    """
    layers = _matrices(network)
    foreign = {kind for kind in {type(layer) for layer, _ in layers} if trust.check_classes(kind.__mro__)}
    sizes = [size for layer, size in layers if layer in unconverted or type(layer) in foreign]
    return 2 * len(sizes) > len(layers) and _is_cpu_bound(sum(sizes), tokens, device, len(sizes) * _LAYER_FLOPS)


def waits_for_a_patch(
    network: nn.Module,
    tokens: float,
    device: torch.device,
    is_block: Callable[[str, nn.Module], bool],
    slots: Collection[str],
) -> bool:
    """Returns whether a transformer's blocks are too short to hide the graph breaks of opaque patches in `slots`.

    A block has such a break only if its code names one of the slots. Most models ignore most slots.
    """
    blocks = [block for _, block in outermost(network, is_block)]
    classes = [set(map(type, block.modules())) for block in blocks]
    callers = {kind for kind in set().union(*classes) if _has_literal(kind, slots)}
    patched = sum(not callers.isdisjoint(each) for each in classes)
    weights = sum(size for block in blocks for _, size in _matrices(block))
    return _is_cpu_bound(weights, tokens, device, patched * _PATCHED_BLOCK_FLOPS)


def _has_literal(kind: type, strings: Collection[str]) -> bool:
    """Returns whether a method of the class, or a function nested in one, has one of the strings as a constant."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    constants: list[object] = [member.__code__ for member in members if isinstance(member, FunctionType)]
    for constant in constants:
        constants += constant.co_consts if isinstance(constant, CodeType) else ()
    return any(isinstance(constant, str) and constant in strings for constant in constants)


def _matrices(module: nn.Module) -> list[tuple[nn.Module, int]]:
    """Returns each layer that has a weight matrix, with that matrix's number of elements."""
    weights = [(layer, layer._parameters.get("weight")) for layer in module.modules()]
    return [(layer, math.prod(each.shape)) for layer, each in weights if each is not None and len(each.shape) > 1]


def _is_cpu_bound(weights: int, tokens: float, device: torch.device, flops_per_sm: float) -> bool:
    return 2 * weights * tokens < flops_per_sm * effective_sms(device)


def effective_sms(device: torch.device) -> float:
    """Returns the GPU's number of SMs, scaled to the speed of Hopper's, or 0 for any other device."""
    if device.type != "cuda":
        return 0
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count / (1 if card.major in _DATA_CENTRE_CARDS else 2)
