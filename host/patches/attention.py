"""What becomes of a call of one of ComfyUI's attention functions.

- One that is written in torch is exact, and becomes our own attention operation. With a mask, it stays as it is.
- One that calls a library which the user chose (xformers, FlashAttention, SageAttention) stays as it is, as one
  operation of the graph. So does an override that only picks such a function.
- Any other is a graph break.

They are told by their code, because `functools.wraps` gives a replacement the name of the function that it replaces.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ...graph.bindings import Bindings
from ...graph.fallback import Reason
from ...register_comfy.attention import attention, attention_of_heads
from ...register_comfy.patches import cells
from ...register_comfy.sources import is_vouched_for
from .slots import trust

OVERRIDE = "optimized_attention_override"

_IN_TORCH = {f"attention_{kind}" for kind in ("basic", "sub_quad", "split", "pytorch")}
_LIBRARIES = {f"attention{kind}" for kind in ("_xformers", "_flash", "_sage", "3_sage", "_comfy_kitchen_int8")}
_OPTIONS = {"attn_precision", "transformer_options", "_inside_attn_wrapper", "low_precision_attention"}
_LARGEST_BATCH = 2**15


def in_our_own_terms(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """The result of an exact function, or None if it is passed a mask or anything else that ours does not take."""
    named = dict(zip(("q", "k", "v", "heads", "mask"), args, strict=False), **kwargs)
    given = {name for name, value in named.items() if value is not None and value is not False} - _OPTIONS
    if len(args) > 5 or given - {"skip_reshape"} != {"q", "k", "v", "heads"}:
        return None
    q, k, v = named["q"], named["k"], named["v"]
    if q.shape[0] > _LARGEST_BATCH:
        return None
    if "skip_reshape" in given:
        return attention_of_heads(q, k, v) if k.shape[:2] == q.shape[:2] and v.shape == k.shape else None
    v = v.flatten(2) if v.ndim > 3 else v  # SD3 leaves its heads apart.
    return attention(q, k, v, named["heads"]) if k.shape[::2] == q.shape[::2] and v.shape == k.shape else None


def is_exact(function: Any, bindings: Bindings) -> bool:
    return _name(function) in _IN_TORCH and trust().reach(function, bindings)


def calls_a_library(function: Any, bindings: Bindings) -> bool:
    if found := _name(function) in _LIBRARIES:
        bindings.add_code(function.__code__, function.__globals__)
    return found


def only_picks(override: Any) -> bool:
    """Whether an override is one that the registry vouches for, or ComfyUI's own around one of its functions."""
    if _name(override) == OVERRIDE and "optimized_attention" in cells(override):
        return _name(unwrapped(cells(override)["optimized_attention"].cell_contents)) in _LIBRARIES | {
            "attention_pytorch"
        }
    return hasattr(override, "__code__") and is_vouched_for(override.__code__)


def check_own_choice(modules: Iterable[nn.Module]) -> Reason | None:
    """After 0.33, a checkpoint can choose a layer's attention. A recording's override would hide that choice."""
    if any(getattr(module._modules.get("comfy_attention"), "function", None) for module in modules):
        return Reason("the checkpoint chooses its own attention")
    return None


def unwrapped(function: Any) -> Any:
    """Without the decorator through which ComfyUI offers each call to an override."""
    return getattr(function, "__wrapped__", function) if _name(function) == "wrapper" else function


def _name(function: Any) -> str | None:
    """That of trusted code."""
    return function.__code__.co_name if hasattr(function, "__code__") and not trust().owner(function) else None
