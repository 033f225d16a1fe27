"""The converter for IPAdapter_plus, InstantID and PuLID, whose patch objects each hold a list of adapters.

Their own code is recorded, with placeholders for whatever changes from queue to queue:

- The image's keys and values are projected once a run and become graph inputs. The packs only select, repeat or zero
  an embedding before they project it, so they can do the same to its projection.
- A weight is a number in an input tensor. An adapter at weight 0, or outside its range, is left out, as in stock.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from operator import is_
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..graph.checksums import Checksums
from ..graph.ephemerons import EphemeronTable
from ..graph.fallback import Fallback
from .patches import Prepared, function_of, register_patch
from .sources import fingerprint

KNOWN = {
    *("495d85e7608b94ff", "21cfa2bac95bbe4b", "3d0e6c5c86d9a06c"),  # IPAdapter_plus 9d076a3
    *("85596bca20afd4c4", "8f72f987c6e4ec38", "3d0e6c5c86d9a06c"),  # InstantID 1ef34ef
    *("85596bca20afd4c4", "5085b1337bcb3693", "3d0e6c5c86d9a06c"),  # PuLID 4e1fd40
}
"""The fingerprints of the tested functions: each pack's `__call__`, its attention and `tensor_to_size`."""

_OWNERS = ("ipadapter", "pulid")
_NOT_SETTINGS = (*_OWNERS, "module_key", "weight", "cond", "uncond", "cond_alt", "mask", "sigma_start", "sigma_end")
_MARKS_SDXL = "101_to_k_ip"
_ATTENTION = "optimized_attention"


class Code(NamedTuple):
    """A pack's function, and the attention function that its globals currently name."""

    function: Any
    attention: Any


class Adapter(NamedTuple):
    """The settings of one adapter that a recording specialises on.

    The adapter's graph inputs are its weights, cond, uncond, alternative embeddings and mask.
    """

    code: Code
    owner: str
    is_sdxl: bool
    weighted_layers: tuple[int | None, ...] | None
    alternatives: tuple[int, ...]
    has_mask: bool
    options: tuple[tuple[str, Any], ...]


class _CacheEntry(NamedTuple):
    run: Hashable
    state: list[Any]
    weights: list[tuple[dict[str, Any], Tensor]]
    """Each projection's `_parameters` dict, with the weight that was used."""
    checksums: Checksums
    prepared: Prepared
    """The result without the adapters' weights, which `prepare` prepends to its inputs."""


_cache: EphemeronTable[_CacheEntry] = EphemeronTable()
"""The cached projections of each patch."""
_last_call: list[Any] = [None, None, math.inf, None]
"""The last model call's `sigmas`, `cond_or_uncond` (a new list in each call), sigma as a float, and device."""
_checksums: list[Any] = [[], Checksums()]
"""The checksums of the cache entries, as a list and joined into one."""
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


def prepare(patch: Any, options: Mapping[str, Any], run: Hashable) -> Prepared:
    """Returns the patch's `Prepared`. This runs per layer before each launch, so a hit mostly compares identities."""
    if "ad_params" in options or "sigmas" not in options:
        raise Fallback("AnimateDiff picks the frames")
    sigmas, call = options["sigmas"], type(patch).__call__
    try:
        if _last_call[0] is not sigmas or _last_call[1] is not options["cond_or_uncond"]:
            _last_call[:] = sigmas, options["cond_or_uncond"], float(sigmas[0]), sigmas.device
            _clear_cache_if_stale(run)
        sigma, device = _last_call[2:]
        state = [call, call.__globals__.get(_ATTENTION)]
        active: list[tuple[Any, dict[str, Any]]] = []
        numbers: list[Tensor] = []
        for callback, given in zip(patch.callback, patch.kwargs, strict=True):
            weights = _weights(given["weight"])
            if weights and given["sigma_end"] <= sigma <= given["sigma_start"]:
                state += [callback, callback.__globals__.get(_ATTENTION), *given.values(), *weights]
                active.append((callback, given))
                numbers.append(_weight_tensor(len(numbers), device, *weights.values()))
        entry = _cache.get(patch)
        if not (entry and run and entry.run == run and _is_current(entry, state)):
            entry = _cache[patch] = _projected(patch, active, device)._replace(run=run, state=state)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise Fallback(f"the adapter is not built as expected: {error}") from None
    settings, inputs, reads, codes = entry.prepared
    return Prepared(settings, (*numbers, *inputs), reads, codes)


def _weights(weight: Any) -> dict[int | None, float]:
    """Returns the non-zero weights by layer. The key None means every layer."""
    weights = weight if type(weight) is dict else {None: weight}
    if any(type(each) not in (int, float) for each in weights.values()):
        raise Fallback("the adapter has a weight for each picture")
    return {layer: each for layer, each in weights.items() if each}


def _is_current(entry: _CacheEntry, state: list[Any]) -> bool:
    same_weights = all(table["weight"] is weight for table, weight in entry.weights)
    return same_weights and len(entry.state) == len(state) and all(map(is_, entry.state, state))


def _clear_cache_if_stale(run: Hashable) -> None:
    if (parts := [entry.checksums for entry in _cache.values() if entry.run == run]) != _checksums[0]:
        _checksums[:] = parts, Checksums.joined(parts)
    if not _checksums[1].compare()():
        _cache.clear()


def _projected(patch: Any, active: list[tuple[Any, dict[str, Any]]], device: torch.device) -> _CacheEntry:
    tables, embeddings = [], []
    adapters, inputs, reads = [], [], ["cond_or_uncond"]
    call = _known(function_of(patch))
    for callback, given in active:
        code, owner = _known(callback), next((name for name in _OWNERS if name in given), "")
        _known(callback.__globals__["tensor_to_size"])
        if getattr(patch, "multigpu_kwargs", None) or getattr(given[owner], "multigpu_clones", None):
            raise Fallback("the adapter is on several GPUs")
        layers, weight, mask = given[owner].ip_layers.to_kvs, given["weight"], given.get("mask")
        projections = [layers[f"{given['module_key']}_to_{kind}_ip"] for kind in "kv"]
        if not all(map(_is_linear, projections)):
            raise Fallback("the adapter's projections are not plain linear layers")
        alternatives = given.get("cond_alt") or {}
        tables += [projection._parameters for projection in projections]
        for embedding in (given["cond"], given["uncond"], *alternatives.values()):
            embeddings.append(embedding)
            inputs.append(torch.cat([projection(embedding) for projection in projections], dim=-1))
        inputs += [] if mask is None else [mask]
        settings = tuple((name, value) for name, value in given.items() if name not in _NOT_SETTINGS)
        weighted = tuple(_weights(weight)) if type(weight) is dict else None
        adapters.append(
            Adapter(code, owner, _MARKS_SDXL in layers, weighted, (*alternatives,), mask is not None, settings)
        )
        # Options that the result does not depend on stay out of the key, so that all transformers share recordings.
        if weighted is not None or given.get("weight_type", "linear") != "linear":
            reads += ["block", "transformer_index"]
        reads += [] if mask is None else ["original_shape"]
        if any(type(value) not in (bool, int, str, type(None)) for _, value in settings):
            raise Fallback("the adapter has a setting that no recording can freeze")
    if any(tensor.device != device for tensor in inputs):
        raise Fallback("the adapter is on another device")
    codes = tuple(adapter.code.function.__code__ for adapter in adapters)
    weights = [table["weight"] for table in tables]
    prepared = Prepared((call, tuple(adapters)), tuple(inputs), tuple(dict.fromkeys(reads)), codes)
    return _CacheEntry(None, [], list(zip(tables, weights, strict=True)), Checksums([*weights, *embeddings]), prepared)


def _known(function: Any) -> Code:
    if fingerprint(function.__code__) not in KNOWN:
        raise Fallback("this version of the pack has not been tried")
    return Code(function, function.__globals__.get(_ATTENTION))


def _is_linear(layer: Any) -> bool:
    changed = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return type(layer) is nn.Linear and layer.bias is None and not changed


@functools.lru_cache(maxsize=64)
def _weight_tensor(place: int, device: torch.device, *weights: float) -> Tensor:
    """Returns an adapter's weights as one tensor that all layers share.

    `place` gives two adapters with equal weights distinct tensors, because a call's key records which inputs alias.
    """
    return torch.tensor(weights, dtype=torch.float32, device=device)


class _Weight:
    """A placeholder for a non-zero weight. Given a tensor instead, the packs would read its value on the CPU."""

    def __init__(self, value: Tensor) -> None:
        self._value = value

    def __mul__(self, other: Any) -> Any:
        return other * self._value if isinstance(other, Tensor) else _Weight(self._value * other)

    __rmul__ = __mul__


def convert(prepared: Prepared, attend: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    call, adapters = cast(tuple[Code, tuple[Adapter, ...]], prepared.settings)
    tensors = iter(prepared.inputs[len(adapters) :])
    callbacks, arguments = [], []
    for adapter, numbers in zip(adapters, prepared.inputs, strict=False):
        weights = [_Weight(numbers[row]) for row in range(len(adapter.weighted_layers or "1"))]
        given = dict(adapter.options, module_key="", sigma_start=math.inf, sigma_end=-math.inf)
        given |= {adapter.owner: _placeholder_model(adapter.is_sdxl), "cond": next(tensors), "uncond": next(tensors)}
        given["cond_alt"] = {layer: next(tensors) for layer in adapter.alternatives}
        given["mask"] = next(tensors) if adapter.has_mask else None
        layers = adapter.weighted_layers
        given["weight"] = weights[0] if layers is None else dict(zip(layers, weights, strict=False))
        callbacks.append(_with_our_attention(adapter.code))
        arguments.append(given)
    unread = {"block": ("", 0), "transformer_index": 0, "original_shape": (0, 0, 0, 0)}
    seen = unread | {name: options[name] for name in ("n_heads", *prepared.reads)}
    placeholder = SimpleNamespace(callback=callbacks, kwargs=arguments, get_multigpu_kwargs=lambda device: arguments)
    token = _attend.set(attend)
    try:
        return _with_our_attention(call)(placeholder, q, k, v, seen)
    finally:
        _attend.reset(token)


def _placeholder_model(is_sdxl: bool) -> Any:
    """Returns a placeholder for an adapter's model, which slices keys or values from an already projected embedding."""
    layers: dict[str, Any] = {"_to_k_ip": lambda x: x.chunk(2, dim=-1)[0], "_to_v_ip": lambda x: x.chunk(2, dim=-1)[1]}
    parts = SimpleNamespace(ip_layers=SimpleNamespace(to_kvs=layers | ({_MARKS_SDXL: None} if is_sdxl else {})))
    return SimpleNamespace(**vars(parts), get_multigpu_clone=lambda device: parts)


def _with_our_attention(code: Code) -> Callable[..., Any]:
    """Returns a copy of the pack's function that calls `attend` for attention.

    A recording keeps the copy's globals, so they must not refer to a block.
    """
    function = code.function
    names = function.__globals__ | {_ATTENTION: lambda *args: _attend.get()(code.attention, *args)}
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


for _file, _name in (("CrossAttentionPatch.py", "IPAdapter or InstantID"), ("pulid.py", "PuLID")):
    register_patch(_name, function="Attn2Replace.__call__", file=_file, prepare=prepare)(convert)
