"""The converter for ComfyUI-GGUF's layers: each becomes "produce the weight, then multiply".

The pack's own forward is recorded, with its `cast_bias_weight` replaced by one `produce_weight` operation for each
parameter. That operation reads the packed bytes and the LoRAs from the layer on every call, so nothing can go stale.
The pack is recognised by the source of every function that a layer's call can reach.
"""

import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..graph.bindings import Bindings
from ..graph.fallback import Fallback, Reason
from ..graph.tree import Constant
from .sources import fingerprint, vouch_for, vouch_for_class

BLOCK_SIZES = {
    "Q8_0": (32, 34), "Q4_0": (32, 18), "Q4_1": (32, 20), "Q5_0": (32, 22), "Q5_1": (32, 24), "IQ4_NL": (32, 18),
    "Q2_K": (256, 84), "Q3_K": (256, 110), "Q4_K": (256, 144), "Q5_K": (256, 176), "Q6_K": (256, 210),
    "IQ4_XS": (256, 136),
}  # fmt: skip
"""The number of values and of bytes in one block of each quantised type."""

KNOWN = set(
    """b0c20b5184991787 32e1092788ffc819 aee448167e411bb9 d50bfd381f28151c 35fe42368ac20d99 ad8ed8f5ee1c6e72
    9d6a889e26a09d60 488039c2a7d14d3c 1b99e028ad6d5a2b ec9a2c2cf62b6621 8fff23d3a89c344e a8d42731169b54bb
    d7f80123f4fc79ba 87cecf813bfad336 fa1ac22f9a10041e 6d36b1ab5beb16a7 b80299d8779931f2 cec96a18f03efc46
    e73b80a6b3bd840e 5eabe3dd0d497ec9 2ad62fa704293c82 33d76a5a52390dd2 0a7d38e021b245dc 640e644f30f4287a
    4bff70ffc327e41e 292dace505cae7d8 aef92d2f337516ca 831286b5a366db0a 36e90adad334b0d4 10579b2e1f9750dd
    c0909d138465d87b c66e5cc096376e59 8143a70630145435 ccf535cfbb5248f2 70cf56c7b6e8157e""".split()
)
"""Fingerprints from city96/ComfyUI-GGUF at 795e451. The last is the tensor class's `to` in molbal's fork at 72253d7."""

_DENSE = (None, "F16", "F32")
_CAST = "cast_bias_weight"
_METHODS = (
    "forward",
    "forward_comfy_cast_weights",
    "forward_ggml_cast_weights",
    "is_ggml_quantized",
    _CAST,
    "get_weight",
)
_UNKNOWN_CODE = "this version of the GGUF pack, or a change that another pack has made to it, has not been tried"

Request = tuple[str, torch.dtype, torch.device]
"""The name of the parameter to produce, and its target dtype and device."""

_recognised: weakref.WeakKeyDictionary[FunctionType, Bindings] = weakref.WeakKeyDictionary()


class Lora(NamedTuple):
    """Adds `scale * up @ down` to a weight, or to the part of it that `Tensor.narrow(*offset)` gives."""

    up: Tensor
    down: Tensor
    scale: float
    offset: tuple[int, int, int] | None


class StoredWeight(NamedTuple):
    data: Tensor
    """The stored bytes or floats, as a plain tensor on any device."""
    format: str | None
    """A key of `BLOCK_SIZES`, or None if `data` holds floats."""
    shape: torch.Size
    patches: list[list[Lora] | Callable[[Tensor], Tensor]]
    """The patches in stock's order: groups of plain LoRAs with one offset, and `calculate_weight` calls for others."""


def produce_weight(layer: Any, request: Constant) -> list[Tensor]:
    """Returns a layer's parameter, dequantised and patched. This reference implementation runs the pack's own code."""
    name, dtype, device = cast(Request, request.value)
    return [layer.get_weight(getattr(layer, name).to(device), dtype).to(dtype)]


def is_packed(layer: nn.Module) -> bool:
    """Returns whether `layer` is a GGUF layer with quantised parameters. Raises `Fallback` if it is unsupported."""
    kind: Any = type(layer)
    if not hasattr(kind, "forward_ggml_cast_weights"):
        return False
    functions = [getattr(kind, name, None) for name in _METHODS]
    if not vars(layer).keys().isdisjoint(_METHODS[1:]) or not all(map(_is_known, functions)):
        raise Fallback(_UNKNOWN_CODE)
    for base in kind.__mro__:
        if base.__module__ == kind.get_weight.__module__:
            vouch_for_class(base)
    packed = [each for each in layer._parameters.values() if format_of(each) not in _DENSE]
    if packed and (layer.dequant_dtype is not None or layer.patch_dtype is not None):
        raise Fallback(
            "the Advanced loader's dequant_dtype or patch_dtype is set",
            "set both to default",
            summary="In the Advanced GGUF loader, set dequant_dtype and patch_dtype to default for the whole speed-up.",
        )
    unpackers = kind.get_weight.__globals__["dequantize_tensor"].__globals__["dequantize_functions"]
    for tensor in packed:
        if format_of(tensor) not in (*BLOCK_SIZES, "BF16"):
            raise Fallback(f"there is no kernel for the type {format_of(tensor)}")
        if not (is_label(type(tensor)) and _is_known(unpackers.get(vars(tensor)["tensor_type"]))):
            raise Fallback(_UNKNOWN_CODE)
    if packed and isinstance(layer, nn.Embedding):
        raise Fallback("a quantised embedding has no converter")
    return bool(packed)


def refusal(layer: nn.Module) -> Reason | None:
    """Returns why a GGUF layer cannot be converted, or None for a convertible layer or a non-GGUF one."""
    try:
        is_packed(layer)
    except Fallback as fallback:
        return fallback.reason
    return None


def format_of(tensor: Tensor | None) -> str | None:
    kind = getattr(tensor, "tensor_type", None)
    return None if kind is None else getattr(kind, "name", str(kind))


def is_label(kind: type) -> bool:
    """Returns whether `kind` is the pack's tensor class, which only attaches a type, a shape and patches to data."""
    members = vars(kind)
    is_passive = kind.__bases__ == (Tensor,) and members.keys().isdisjoint(["__torch_function__", "__torch_dispatch__"])
    return is_passive and _is_known(members.get("to")) and _is_known(getattr(members.get("shape"), "fget", None))


def is_dense(tensor: Tensor) -> bool:
    """Returns whether a tensor of the pack's class is unquantised and unpatched, and so can be used as a plain one."""
    return format_of(tensor) in _DENSE and not patches_of(tensor)


def patches_of(tensor: Tensor | None) -> list[Any]:
    """Returns the tensor's patches in the form that ComfyUI's `calculate_weight` takes."""
    return [patch for patches, _ in getattr(tensor, "patches", ()) for patch in patches]


@contextmanager
def producing(layer: Any, produce: Callable[[Any, Constant], list[Tensor]]) -> Iterator[None]:
    """Makes the layer's forward get its parameters from `produce`. Other threads still run the pack's code."""
    thread = threading.get_ident()

    def parameters(x: Tensor) -> list[Tensor | None]:
        if threading.get_ident() != thread:
            return getattr(type(layer), _CAST)(layer, x)
        requests = {name: Constant((name, x.dtype, x.device)) for name in ("weight", "bias")}
        return [None if getattr(layer, name) is None else produce(layer, each)[0] for name, each in requests.items()]

    vars(layer)[_CAST] = parameters
    try:
        yield
    finally:
        del vars(layer)[_CAST]


def add_bindings(layer: nn.Module, bindings: Bindings) -> None:
    """Makes a recording depend on the pack's functions that `produce_weight` replaces."""
    for name in _METHODS:
        bindings.update(_recognised.get(inspect.unwrap(getattr(type(layer), name)), Bindings()))


def stored(layer: Any, name: str) -> StoredWeight:
    tensor = layer._parameters[name]
    data, kind, shape = Tensor.as_subclass(tensor, Tensor), format_of(tensor), tensor.shape
    if kind == "BF16":
        data = data.view(torch.bfloat16)
    patches: list[Any] = []
    if listed := patches_of(tensor):
        space = type(layer).get_weight.__globals__
        merge = space["comfy"].lora.calculate_weight
        loras = [_as_lora(patch, shape) if _is_from_comfyui(merge) else None for patch in listed]
        for _, run in itertools.groupby(zip(loras, listed, strict=True), lambda each: each[0] and [each[0].offset]):
            plain, given = zip(*run, strict=True)
            call = partial(_merged, merge, space["move_patch_to_device"], list(given), tensor.patches[-1][1])
            patches.append(list(plain) if plain[0] else call)
    return StoredWeight(data, kind if kind in BLOCK_SIZES else None, shape, patches)


def _merged(merge: Any, move: Any, patches: list[Any], key: str, weight: Tensor) -> Tensor:
    return merge(move(patches, weight.device), weight, key)


def _as_lora(patch: Any, shape: torch.Size) -> Lora | None:
    """Returns `patch` as a `Lora`, or None unless it is a plain LoRA whose factors fit the weight."""
    strength, adapter, model_strength, offset, function = patch[:5]
    is_stock = type(adapter).__name__ == "LoRAAdapter" and _is_from_comfyui(adapter.calculate_weight)
    if not is_stock or model_strength != 1 or function is not None:
        return None
    up, down, alpha, *extras = adapter.weights
    sizes = list(shape)
    if offset:
        sizes[offset[0]] = offset[2]
    up, down = up.flatten(1), down.flatten(1)
    fits = len(sizes) > 1 and (len(up), up.shape[1], down.shape[1]) == (
        sizes[0],
        len(down),
        torch.Size(sizes[1:]).numel(),
    )
    if not fits or any(each is not None for each in extras) or (offset and offset[0] and len(shape) > 2):
        return None
    return Lora(up, down, float(strength * (1 if alpha is None else alpha / len(down))), offset and tuple(offset))


def _is_from_comfyui(function: Any) -> bool:
    """Checks the function's globals, because `functools.wraps` copies `__module__` but not `__globals__`."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] == "comfy"


def _is_known(function: Any) -> bool:
    """Returns whether `function` is ComfyUI's, or it and every pack function that it names have known fingerprints."""
    if getattr(function, "__globals__", {}).get("__name__", "").startswith("torch._dynamo"):
        function = inspect.unwrap(function)  # Under an old torch, the pack hides one method from the compiler.
    if not isinstance(function, FunctionType) or _is_from_comfyui(function):
        return isinstance(function, FunctionType)
    if function in _recognised and _recognised[function].are_current():
        return True
    code, space, bindings = function.__code__, function.__globals__, Bindings()
    if fingerprint(code) not in KNOWN:
        return False
    for callee in (space.get(name) for name in code.co_names if name != function.__name__):
        if callable(callee) and not isinstance(callee, type):
            if not _is_known(callee):
                return False
            bindings.update(_recognised.get(callee, Bindings()))
    bindings.add_code(code, space)
    vouch_for(code)
    _recognised[function] = bindings
    return True
