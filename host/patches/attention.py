"""What becomes of a call of one of ComfyUI's attention functions.

- One that is written in torch is exact, and becomes our own attention operation. With a mask that is not
  an additive one over the keys, it stays as it is.
- One that calls a library which the user or the checkpoint chose (xformers, FlashAttention, SageAttention,
  comfy-kitchen) stays as it is, as one operation of the graph. So does an override that only picks such a function.
- Any other is a graph break.

They are told by their code, because `functools.wraps` gives a replacement the name of the function that it replaces.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn

from ...graph.bindings import Bindings
from ...graph.fallback import Reason
from ...register_comfy.attention import attend, attention, attention_of_heads
from ...register_comfy.patches import cells
from ...register_comfy.sources import is_vouched_for
from .slots import trust

OVERRIDE = "optimized_attention_override"

_IN_TORCH = {f"attention_{kind}" for kind in ("basic", "sub_quad", "split", "pytorch")}
_LIBRARIES = {f"attention{kind}" for kind in ("_xformers", "_flash", "_sage", "3_sage")}
_KITCHEN = "attention_comfy_kitchen_"
_PREFERRED = "preferred_attention"
_OPTIONS = {"attn_precision", "transformer_options", "_inside_attn_wrapper", "low_precision_attention"}
_WITH_HEADS = {"enable_gqa", "skip_output_reshape"}
_LARGEST_BATCH = 2**15


def in_our_own_terms(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Computes a call of an exact function with our operation, or returns None if that does not take its arguments."""
    named = dict(zip(("q", "k", "v", "heads", "mask"), args, strict=False), **kwargs)
    given = {name for name, value in named.items() if value is not None and value is not False} - _OPTIONS
    if len(args) > 5 or given - {"mask", "skip_reshape", *_WITH_HEADS} != {"q", "k", "v", "heads"}:
        return None
    q, k, v, mask = named["q"], named["k"], named["v"], named.get("mask")
    if q.shape[0] > _LARGEST_BATCH or not (mask is None or _is_key_mask(mask, q)):
        return None
    mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    if "skip_reshape" in given:
        if k.shape[0] != q.shape[0] or v.shape != k.shape or not ("enable_gqa" in given or k.shape[1] == q.shape[1]):
            return None
        return (attend if "skip_output_reshape" in given else attention_of_heads)(q, k, v, mask)
    v = v.flatten(2) if v.ndim > 3 else v  # SD3 leaves its heads apart.
    fits = k.shape[::2] == q.shape[::2] and v.shape == k.shape and not given & _WITH_HEADS
    return attention(q, k, v, named["heads"], mask) if fits else None


def _is_key_mask(mask: Tensor, q: Tensor) -> bool:
    """ComfyUI's functions disagree about boolean masks, so only additive ones are taken."""
    return mask.dtype == q.dtype and mask.shape[1:-1] in ((1,), (1, 1))


def is_exact(function: Any, bindings: Bindings) -> bool:
    return _name(function) in _IN_TORCH and trust().reach(function, bindings)


def calls_a_library(function: Any, bindings: Bindings) -> bool:
    if found := _is_library(_name(function)):
        bindings.add_code(function.__code__, function.__globals__)
    return found


def only_picks(override: Any) -> bool:
    """Whether an override is one that the registry vouches for, or ComfyUI's own around one of its functions."""
    if _name(override) == OVERRIDE and "optimized_attention" in cells(override):
        name = _name(unwrapped(cells(override)["optimized_attention"].cell_contents))
        return name == "attention_pytorch" or _is_library(name)
    return hasattr(override, "__code__") and is_vouched_for(override.__code__)


def preferred(wrapper: FrameType) -> tuple[Any, dict[str, Any]] | None:
    """The attention function that the checkpoint chose for this call, with its settings.

    ComfyUI's wrapper keeps that choice from an override, and a recording always has one, so it is read from the frame.
    """
    is_offered = _PREFERRED in wrapper.f_code.co_varnames
    function = getattr(wrapper.f_locals.get(_PREFERRED), "function", None) if is_offered else None
    if isinstance(function, partial) and not function.args:
        return function.func, function.keywords
    return None if function is None else (function, {})


def check_own_choice(modules: Iterable[nn.Module]) -> Reason | None:
    """Refuses a checkpoint's choice of attention if ComfyUI passes it on in a way that `preferred` does not know."""
    if any(getattr(module._modules.get("comfy_attention"), "function", None) for module in modules):
        from comfy.ldm.modules.attention import attention_pytorch

        if _PREFERRED not in attention_pytorch.__code__.co_varnames:
            return Reason("the checkpoint chooses its own attention")
    return None


def _is_library(name: str | None) -> bool:
    return name in _LIBRARIES or (name or "").startswith(_KITCHEN)


def unwrapped(function: Any) -> Any:
    """Without the decorator through which ComfyUI offers each call to an override."""
    return getattr(function, "__wrapped__", function) if _name(function) == "wrapper" else function


def _name(function: Any) -> str | None:
    """That of trusted code."""
    return function.__code__.co_name if hasattr(function, "__code__") and not trust().owner(function) else None
