"""Measures the per-layer FLOPs of a network whose blocks were discovered from its structure.

The first call of each run is measured. A layer outside the redirected blocks is counted exactly, from its own tensors.
A layer inside one is never called while the block replays, so it is counted from the block's inputs and outputs.
Attention's own matmuls are left out.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy.cycle.redirect import REDIRECT, redirected
from ...deploy.model.compiled import is_compiled
from ...deploy.model.discover import outermost
from ...deploy.report import Work
from ..weights.version import current_run

_WITHOUT_PIXELS = ("img_mod.", "modulation", "adaln", "txt", "add_", "context_", "cross_attn.k", "cross_attn.v")
"""Name fragments of layers that see only one vector per image, or a prompt's few tokens."""
_RESAMPLERS = ("sample", "shuffle", "pool")
_OUTSIDE = "outside "
"""A name prefix that keeps a layer which was called directly from counting as part of its parent block."""


class Meter:
    def __init__(self) -> None:
        self._work: dict[str, tuple[Hashable, Work]] = {}
        """Maps a method's name to the run in which it was measured, and the measurement."""

    def work(self, network: nn.Module, method: str) -> Work:
        return self._work.get(method, (None, ()))[1]

    @contextmanager
    def measuring(self, network: nn.Module, method: str) -> Iterator[None]:
        """Measures the enclosed call of `method`. Only the first call of a run is measured."""
        is_measured = method in self._work and self._work[method][0] == current_run()
        blocks = {} if is_measured else _blocks_of(network)
        if not any(map(_is_redirected, blocks)):
            yield
            return
        counts: Counter[str] = Counter()
        inside: list[nn.Module] = []
        with ExitStack() as stack:
            for block, path in blocks.items():
                forward = vars(block).get(REDIRECT) or block._call_impl
                stack.enter_context(redirected(block, partial(_block, counts, inside, path, block, forward)))
            for path, layer in network.named_modules():
                if _weights(layer) and not _is_redirected(layer):
                    stack.enter_context(redirected(layer, partial(_layer, counts, inside, path, layer)))
            yield
        self._work[method] = current_run(), tuple(counts.items())


def _blocks_of(network: nn.Module) -> dict[nn.Module, str]:
    if _is_redirected(network):
        return {network: ""}
    return {block: path for path, block in reversed(list(outermost(network, _is_block)))}


def _is_block(path: str, module: nn.Module) -> bool:
    """Returns whether to count a module as a whole. Like a redirected block, a compiled one never calls its layers."""
    return _is_redirected(module) or is_compiled(module)


def _is_redirected(module: nn.Module) -> bool:
    return vars(module).get(REDIRECT) is not None


def _layer(
    counts: Counter[str], inside: list[nn.Module], path: str, layer: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    result = layer._call_impl(*args, **kwargs)
    if not inside:
        (inputs, outputs), is_transposed = _widths(layer), getattr(layer, "transposed", False)
        if (tensor := next(_tensors([*args, *kwargs.values()] if is_transposed else [result]), None)) is not None:
            counts[_OUTSIDE + path] += _weights(layer) * tensor.numel() // (inputs if is_transposed else outputs)
    return result


def _block(
    counts: Counter[str],
    inside: list[nn.Module],
    path: str,
    block: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls a block and counts its work. The layers' meters are removed meanwhile, since the guard would see them."""
    modules = list(block.named_modules())[1:]
    layers = {name: layer for name, layer in modules if _weights(layer)}
    taken = [(vars(layer), vars(layer).pop(REDIRECT)) for layer in layers.values() if _is_metered(layer)]
    inside.append(block)
    try:
        result = forward(*args, **kwargs)
    finally:
        inside.pop()
        for state, redirect in taken:
            state[REDIRECT] = redirect
    before, after = (_positions(values, list(layers.values())) for values in ([*args, *kwargs.values()], [result]))
    positions = before or after
    for name, module in modules:
        if after and _resamples(module) and not getattr(module, "transposed", False):
            positions = after
        if name in layers and not any(word in name.lower() for word in _WITHOUT_PIXELS):
            counts[f"{path}.{name}"] += _weights(module) * positions
        if after and _resamples(module):
            positions = after
    return result


def _is_metered(layer: nn.Module) -> bool:
    arguments = getattr(vars(layer).get(REDIRECT), "args", ())
    return any(isinstance(each, partial) and each.func is _layer for each in arguments)


def _resamples(module: nn.Module) -> bool:
    stride = vars(module).get("stride")
    is_strided = isinstance(stride, tuple) and max(stride) > 1
    return is_strided or any(word in type(module).__name__.lower() for word in _RESAMPLERS)


def _positions(values: list[Any], layers: list[nn.Module]) -> int:
    """Returns the largest pixel or token count among the tensors whose channels match one of the layers."""
    widths = {width for layer in layers for width in _widths(layer)}
    axes = (1, -1) if any("kernel_size" in vars(layer) for layer in layers) else (-1, 1)
    tensors = [tensor for tensor in _tensors(values) if tensor.ndim > 1 and tensor.numel()]
    fitting = [[each.numel() // each.shape[axis] for axis in axes if each.shape[axis] in widths] for each in tensors]
    guess = tensors[0].numel() // tensors[0].shape[axes[0]] if tensors else 0
    return max((found[0] for found in fitting if found), default=guess)


def _tensors(values: list[Any]) -> Iterator[Tensor]:
    for value in values:
        yield from (each for each in (value if type(value) in (list, tuple) else [value]) if isinstance(each, Tensor))


def _widths(layer: nn.Module) -> tuple[int, int]:
    """Returns (in, out) channels, or zeros. Declared sizes take priority, as a weight may be packed or parametrised."""
    if layer._modules.keys() - {"parametrizations"} or isinstance(layer, nn.Embedding):
        return 0, 0
    state, weight = vars(layer), layer._parameters.get("weight")
    for suffix in ("channels", "features"):
        inputs, outputs = state.get(f"in_{suffix}"), state.get(f"out_{suffix}")
        if isinstance(inputs, int) and isinstance(outputs, int) and (suffix == "features" or "kernel_size" in state):
            return inputs, outputs
    return (math.prod(weight.shape[1:]), weight.shape[0]) if weight is not None and len(weight.shape) > 1 else (0, 0)


def _weights(layer: nn.Module) -> int:
    """Returns the multiply-adds per position of a linear layer or a convolution, and 0 for any other module."""
    state, (inputs, outputs) = vars(layer), _widths(layer)
    kernel = state.get("kernel_size", ())
    return inputs and inputs * outputs * (math.prod(kernel) if isinstance(kernel, tuple) else 1) // state.get(
        "groups", 1
    )
