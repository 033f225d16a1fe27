"""Describes how ComfyUI's layers use their weights, which decides whether a graph may read them."""

from typing import Any

from torch import nn


def is_quantized(layer: nn.Module) -> bool:
    """Returns whether `layer` is quantised although its weight is a plain tensor.

    That is true of ComfyUI's fp8 GEMM layers and, in 0.3.75, of layers with a scale.
    """
    import comfy.ops

    return isinstance(layer, comfy.ops.fp8_ops.Linear) or "scale_weight" in layer._parameters


def layer_functions() -> list[tuple[object, str]]:
    """Returns ComfyUI's functions that run a layer without calling it, as (module, name) pairs.

    `linear_input_act` fuses an activation into a quantised GEMM, and casts the layer's weights itself.
    """
    import comfy.ops

    return [(comfy.ops, "linear_input_act")] if hasattr(comfy.ops, "linear_input_act") else []


def weight_functions(layer: nn.Module) -> list[Any]:
    """Returns the functions that ComfyUI applies to a layer's weight and bias on each call."""
    return [*getattr(layer, "weight_function", ()), *getattr(layer, "bias_function", ())]
