"""Changes that apply to any network: writes to its weights, and stateful replacements of functions that it calls.

Each change is a context manager, given the network and an amount.
"""

import signal
import sys
import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch as replaced

import torch
import torch.nn.functional as F

from .adapters import draw
from .rig import CALLS

NETWORKS, INTERRUPTIONS = weakref.WeakSet(), []
_SCRIPTED = torch.jit.CompilationUnit("def share(heads: int) -> float:\n    return 1.0 + 1.0 / heads\n").share


def layers(network, ndim):
    """Returns the layers whose weight has a number of dimensions in `ndim`."""
    return [layer for layer in network.modules() if getattr(layer._parameters.get("weight"), "ndim", 0) in ndim]


def _in_use(layer):
    """Returns the weight that the layer computes with, which under dynamic VRAM is a copy."""
    import comfy.model_management as manager
    import comfy.ops

    if not hasattr(layer, "_v"):
        return layer.weight.data
    found = comfy.ops.cast_bias_weight(layer, None, torch.float32, manager.get_torch_device(), offloadable=True)
    comfy.ops.uncast_bias_weight(layer, *found)
    return layer._v_weight


@contextmanager
def written(chosen, write):
    weights = list(map(_in_use, chosen))
    saved = [weight.clone() for weight in weights]
    for weight in weights:
        write(weight)
    try:
        yield
    finally:
        for weight, values in zip(weights, saved, strict=True):
            weight.copy_(values)


@contextmanager
def flipped_or_doubled(network, amount):
    """Negates or doubles weights. Both are exactly reversible, so two such writes can be undone in any order."""
    weights, factor = list(map(_in_use, layers(network, (2, 4, 5)))), -1.0 if amount < 0 else 2.0
    torch._foreach_mul_(weights[::3], factor)
    try:
        yield
    finally:
        torch._foreach_div_(weights[::3], factor)


def scaled_weights(network, amount):
    return written(layers(network, (2, 4, 5)), lambda weight: weight.mul_(1 + amount / 8))


def scaled_norms(network, amount):
    return written(layers(network, (1,)), lambda weight: weight.mul_(1 + amount / 4))


@contextmanager
def replaced_norms(network, amount):
    """Replaces the norms' weights with new parameters, and keeps the old ones alive."""
    with ExitStack() as undo:
        for norm in layers(network, (1,)):
            undo.enter_context(
                replaced.object(norm, "weight", torch.nn.Parameter(norm.weight * (1 + amount / 4), False))
            )
        yield


def one_scaled_row(network, amount):
    return written(layers(network, (2, 4, 5)), lambda weight: weight[len(weight) // 3].mul_(2 * amount - 2))


def a_corner_off_the_diagonal(network, amount):
    def write(weight):
        weight[: len(weight) // 4, weight.shape[1] // 2 :] *= 1.5 * amount - 1

    return written(layers(network, (2, 4, 5)), write)


def one_value_in_each_layer(network, amount):
    def write(weight):
        weight[(len(weight) // 3, *[-1] * (weight.ndim - 1))] += 4 * amount

    return written(layers(network, (2, 4, 5)), write)


@contextmanager
def hooks_that_know_their_network(network, amount):
    """Adds hooks that refer to the network, as block-swap packs do. `NETWORKS` shows whether it is still freed."""
    NETWORKS.add(network)
    with ExitStack() as hooks:
        for layer in layers(network, (2, 4, 5))[::4]:
            hooks.enter_context(layer.register_forward_hook(lambda _, args, out: network and out * (1 + amount / 4)))
        yield


def a_closure_over_the_network(network, amount):
    NETWORKS.add(network)
    silu = F.silu
    return replaced.object(F, "silu", lambda x, inplace=False: network and silu(x) * (1 + amount / 4))


@contextmanager
def interruptions():
    """Runs a profiling timer whose handler also drops objects with finalizers. The finalizers call torch."""

    class Finalized:
        def __del__(self):
            INTERRUPTIONS.append(float(torch.ones(2, device="cpu").sum()))

    def handler(number, frame):
        frame = frame.f_back
        weakref.finalize(Finalized(), torch.zeros, 1, device="cpu")

    earlier = signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.002, 0.002)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)


def a_merged_lora(network, amount):
    def merge(weight):
        up, down = draw("up", len(weight), 2), draw("down", 2, weight[0].numel())
        weight.add_((up @ down).reshape(weight.shape).to(weight), alpha=amount / 4)

    return written(layers(network, (2, 4, 5)), merge)


@contextmanager
def hooks_that_write(network, amount):
    """Adds hooks that change a block's weights before its forward and restore them afterwards."""
    with ExitStack() as hooks, ExitStack() as undo:
        for block in (each for each in network.modules() if type(each).__name__.endswith("Block")):
            if not any(type(inner).__name__.endswith("Block") for inner in list(block.modules())[1:]):
                pre = block.register_forward_pre_hook(lambda m, _: undo.enter_context(flipped_or_doubled(m, amount)))
                hooks.enter_context(pre)
                hooks.enter_context(block.register_forward_hook(lambda *_: undo.close()))
        yield


def a_counting_activation(network, amount):
    silu, seen = F.silu, {}

    def counting(x, inplace=False):
        CALLS.append("silu")
        seen[x.shape[0]] = count = seen.get(x.shape[0], 0) + 1
        return silu(x) * (1 + amount / (4 + count % 3))

    return replaced.object(F, "silu", counting)


@contextmanager
def _attention(change):
    """Replaces the attention function in each of ComfyUI's model modules, since each imports its own reference."""
    from comfy.ldm.modules.attention import optimized_attention as stock

    def attention(q, k, v, heads, *args, **kwargs):
        CALLS.append("attention")
        gain = change(heads, kwargs.get("transformer_options", {}))
        return stock(q, k, v, heads, *args, **kwargs) * gain

    with ExitStack() as undo:
        for module in [module for name, module in sys.modules.items() if name.startswith("comfy.ldm.")]:
            for name in ("optimized_attention", "optimized_attention_masked"):
                if vars(module).get(name) is stock:
                    undo.enter_context(replaced.object(module, name, attention))
        yield


def attention_that_copies_the_options(network, amount):
    return _attention(lambda heads, options: 2 * amount - 2 if "sigmas" in options.copy() else 1.5)


def attention_with_a_table(network, amount):
    calls, gains = iter(range(10**6)), {}
    return _attention(lambda heads, options: gains.setdefault(heads, [amount, 3.0, -2.0])[next(calls) % 3])


def attention_that_tries_torchscript(network, amount):
    def gain(heads, options):
        try:
            return (amount - 1) * _SCRIPTED(heads)
        except RuntimeError:
            return 1.0

    return _attention(gain)


def _by_name(*changes):
    return {change.__name__: change for change in changes}


WITHOUT_ATTENTION = _by_name(
    scaled_weights,
    scaled_norms,
    replaced_norms,
    one_scaled_row,
    a_corner_off_the_diagonal,
    one_value_in_each_layer,
    a_merged_lora,
    hooks_that_write,
    hooks_that_know_their_network,
    a_closure_over_the_network,
    a_counting_activation,
)
ANYWHERE = WITHOUT_ATTENTION | _by_name(
    attention_that_copies_the_options, attention_with_a_table, attention_that_tries_torchscript
)
