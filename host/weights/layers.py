"""What ComfyUI's layers do with their weights, which decides whether a graph may read them."""

from typing import Any

from torch import nn


def is_quantized(layer: nn.Module) -> bool:
    """ComfyUI's layers for fp8 matrix multiplications, and in 0.3.75 those with a scale, keep plain weights."""
    import comfy.ops

    return isinstance(layer, comfy.ops.fp8_ops.Linear) or "scale_weight" in layer._parameters


def layer_functions() -> list[tuple[object, str]]:
    """`linear_input_act` fuses an activation into a quantised GEMM, for which it casts the layer's weights itself."""
    import comfy.ops

    return [(comfy.ops, "linear_input_act")] if hasattr(comfy.ops, "linear_input_act") else []


def weight_functions(layer: nn.Module) -> list[Any]:
    """What ComfyUI applies to a layer's weights on each call."""
    return [*getattr(layer, "weight_function", ()), *getattr(layer, "bias_function", ())]
