"""Converters for ComfyUI's own guidance patches."""

from collections.abc import Callable
from itertools import product
from typing import Any

from torch import Tensor

from .attention import attention
from .patches import register_patch

_UNCOND = 1


@register_patch(
    "SAG",
    function="SelfAttentionGuidance.execute.<locals>.attn_and_record",
    file="comfy_extras/nodes_sag.py",
    reads=("cond_or_uncond",),
    exports=("attn_scores",),
)
def self_attention(patch: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    if _UNCOND in options["cond_or_uncond"]:
        return patch(q, k, v, options)
    return attention(q, k, v, options["n_heads"])


@register_patch(
    "PAG",
    function="PerturbedAttentionGuidance.execute.<locals>.perturbed_attention",
    file="comfy_extras/nodes_pag.py",
)
def perturbed_attention(patch: Callable[..., Tensor], *arguments: Any) -> Tensor:
    return patch(*arguments)


def free_u(patch: Callable[..., Any], h: Tensor, skip: Tensor, options: dict[str, Any]) -> Any:
    """Runs FreeU on a copy of `h`, because FreeU scales it in place and graph operations must not mutate inputs."""
    return patch(h.clone(), skip, options)


for _node, _method in product(("FreeU", "FreeU_V2"), ("patch", "execute")):
    _function = f"{_node}.{_method}.<locals>.output_block_patch"
    register_patch("FreeU", function=_function, file="comfy_extras/nodes_freelunch.py")(free_u)
