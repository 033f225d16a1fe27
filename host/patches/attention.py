"""Decides how a call of one of ComfyUI's attention functions is recorded.

- A function written in torch is exact, and becomes our attention operation. If its mask is not an additive mask over
  the keys, the function is kept.
- A function that calls a library chosen by the user or the checkpoint (xformers, FlashAttention, SageAttention,
  comfy-kitchen) is kept, as one operation of the graph. So is an override that only selects such a function.
- Any other function is a graph break.

Functions are identified by their code objects, because `functools.wraps` gives a replacement the original's name.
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
_MAX_BATCH = 2**15


def convert_call(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Computes a call of an exact attention function with our operation. Returns None for unsupported arguments."""
    named = dict(zip(("q", "k", "v", "heads", "mask"), args, strict=False), **kwargs)
    given = {name for name, value in named.items() if value is not None and value is not False} - _OPTIONS
    if len(args) > 5 or given - {"mask", "skip_reshape", *_WITH_HEADS} != {"q", "k", "v", "heads"}:
        return None
    q, k, v, mask = named["q"], named["k"], named["v"], named.get("mask")
    if q.shape[0] > _MAX_BATCH or not (mask is None or _is_key_mask(mask, q)):
        return None
    mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    if "skip_reshape" in given:
        if k.shape[0] != q.shape[0] or v.shape != k.shape or not ("enable_gqa" in given or k.shape[1] == q.shape[1]):
            return None
        return (attend if "skip_output_reshape" in given else attention_of_heads)(q, k, v, mask)
    v = v.flatten(2) if v.ndim > 3 else v  # SD3 passes V with a separate head axis.
    fits = k.shape[::2] == q.shape[::2] and v.shape == k.shape and not given & _WITH_HEADS
    return attention(q, k, v, named["heads"], mask) if fits else None


def _is_key_mask(mask: Tensor, q: Tensor) -> bool:
    """Returns whether `mask` is additive over the keys. ComfyUI's functions treat boolean masks inconsistently."""
    return mask.dtype == q.dtype and mask.shape[1:-1] in ((1,), (1, 1))


def is_exact(function: Any, bindings: Bindings) -> bool:
    return _name(function) in _IN_TORCH and trust().reach(function, bindings)


def calls_a_library(function: Any, bindings: Bindings) -> bool:
    if found := _is_library(_name(function)):
        bindings.add_code(function.__code__, function.__globals__)
    return found


def only_selects_backend(override: Any) -> bool:
    """Returns whether `override` only selects a backend: it is registered as pure, or is ComfyUI's own selector."""
    if _name(override) == OVERRIDE and "optimized_attention" in cells(override):
        name = _name(unwrapped(cells(override)["optimized_attention"].cell_contents))
        return name == "attention_pytorch" or _is_library(name)
    return hasattr(override, "__code__") and is_vouched_for(override.__code__)


def preferred(wrapper: FrameType) -> tuple[Any, dict[str, Any]] | None:
    """Returns the attention function that the checkpoint chose for this call and its keyword arguments, or None.

    ComfyUI's wrapper does not pass that choice to an override, and recording always installs one, so the choice is read
    from the wrapper's frame.
    """
    is_offered = _PREFERRED in wrapper.f_code.co_varnames
    function = getattr(wrapper.f_locals.get(_PREFERRED), "function", None) if is_offered else None
    if isinstance(function, partial) and not function.args:
        return function.func, function.keywords
    return None if function is None else (function, {})


def check_checkpoint_attention(modules: Iterable[nn.Module]) -> Reason | None:
    """Returns a fallback reason if the checkpoint chooses its attention in a way that `preferred` cannot read."""
    if any(getattr(module._modules.get("comfy_attention"), "function", None) for module in modules):
        from comfy.ldm.modules.attention import attention_pytorch

        if _PREFERRED not in attention_pytorch.__code__.co_varnames:
            return Reason("the checkpoint chooses its own attention")
    return None


def _is_library(name: str | None) -> bool:
    return name in _LIBRARIES or (name or "").startswith(_KITCHEN)


def unwrapped(function: Any) -> Any:
    """Returns `function` without the decorator through which ComfyUI routes each call to an override."""
    return getattr(function, "__wrapped__", function) if _name(function) == "wrapper" else function


def _name(function: Any) -> str | None:
    """Returns the name of the function's code object, or None unless it is a trusted Python function."""
    return function.__code__.co_name if hasattr(function, "__code__") and not trust().owner(function) else None
