"""What ComfyUI's layers do with their weights, which decides whether a graph may read them."""

from typing import Any

from torch import nn


def is_quantized(layer: nn.Module) -> bool:
    """ComfyUI's layers for fp8 matrix multiplications, and in 0.3.75 those with a scale, keep plain weights."""
    import comfy.ops

    return isinstance(layer, comfy.ops.fp8_ops.Linear) or "scale_weight" in layer._parameters


def goes_round_layers(module: nn.Module) -> bool:
    return "linear_input_act" in getattr(getattr(type(module).forward, "__code__", None), "co_names", ())


def weight_functions(layer: nn.Module) -> list[Any]:
    """What ComfyUI applies to a layer's weights on each call."""
    return [*getattr(layer, "weight_function", ()), *getattr(layer, "bias_function", ())]
