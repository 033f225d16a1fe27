"""Finds one transformer's patches in `transformer_options`, and keys each by a `Site` that equal blocks share."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ...deploy.guards.trust import Trust
from ...graph.fallback import A_PATCH, Fallback
from ...graph.tree import flatten
from ...register_comfy.patches import Converter, Prepared, converter_for
from ..weights.version import current_run

BETWEEN_BLOCKS = frozenset(
    [
        "emb_patch",
        "input_block_patch",
        "input_block_patch_after_skip",
        "middle_block_after_patch",
        "output_block_patch",
        "forward_timestep_embed_patch",
    ]
)
"""The slots that the UNet itself calls. Any other slot, including one added later, may be called inside a block."""

_BLOCK_SLOT_PREFIXES = ("attn", "mlp")
"""The name prefixes of ComfyUI's patch slots inside a transformer's blocks."""

SLOTS = ("patches", "patches_replace")

Site = tuple[str, str, Hashable]


_UNPREPARED = Prepared(None)


class Patch(NamedTuple):
    function: Callable[..., Any]
    converter: Converter | None = None
    key: Hashable = None
    """Everything that a recording specialises on for this patch. For an opaque patch, this is its name."""
    prepared: Prepared = _UNPREPARED


@functools.cache
def trust() -> Trust:
    """Returns the `Trust` that covers ComfyUI's own code and its model libraries, but no other pack."""
    import comfy.ops  # It imports comfy-kitchen and comfy-aimdo, in the versions that have them.
    import einops

    own = Path(comfy.ops.__file__).parent
    found = einops, *map(sys.modules.get, ("comfy_kitchen", "comfy_aimdo.model_vbar", "spandrel"))
    libraries = [Path(str(library.__file__)).parent for library in found if library]
    return Trust(own, own.with_name("comfy_extras"), *libraries)


def patches_for(options: dict[str, Any]) -> dict[Site, Patch]:
    found: dict[Site, Any] = {}
    for slot, functions in options.get("patches", {}).items():
        if slot not in BETWEEN_BLOCKS:
            if not isinstance(functions, (list, tuple)):
                raise Fallback(f"the patch slot {slot} holds no list", summary=A_PATCH)
            found.update((("patches", slot, i), function) for i, function in enumerate(functions))
    block = options.get("block")
    for slot, table in options.get("patches_replace", {}).items():
        for where, function in table.items():
            if isinstance(where, tuple) and where[:2] == block:
                found["patches_replace", slot, where[2:]] = function
    return dict(zip(found, map(Classifier(options), found.values()), strict=True)) if found else {}


def opaque_block_slots(options: dict[str, Any]) -> set[str]:
    """Returns the slots inside a transformer's blocks that hold an opaque patch."""
    return {
        slot
        for slot, functions in options.get("patches", {}).items()
        if str(slot).startswith(_BLOCK_SLOT_PREFIXES) and isinstance(functions, (list, tuple))
        if not all(map(converter_for, functions))
    }


def slots_with(stubs: dict[Site, Callable[..., Any]], block: Any) -> dict[str, Any]:
    """Inverts `patches_for`: returns options that hold `stubs` in place of the patches.

    `patches_replace` is keyed by `block`. For a model that does not name its blocks it is left out, so that the model
    reads the live table.
    """
    options: dict[str, Any] = {"patches": {}} | ({"patches_replace": {}} if block else {})
    for (kind, slot, place), stub in stubs.items():
        if kind == "patches":
            options[kind].setdefault(slot, []).append(stub)
        else:
            options[kind].setdefault(slot, {})[block + place] = stub
    return options


class Classifier:
    """Classifies each patch of one call as converted or opaque."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._run = options, current_run()
        # A full graph's key already holds the prepared values, so reads of their source options must not be tracked.
        self._untracked = dict(dict.items(options))
        self._read: dict[tuple[str, ...], Hashable] = {}

    def __call__(self, function: Any) -> Patch:
        if converter := converter_for(function):
            with suppress(Fallback):
                prepared = converter.prepared(function, self._untracked, self._run)
                key = (
                    converter.name,
                    converter.convert,
                    prepared.settings,
                    self._values(converter.reads + prepared.reads),
                )
                return Patch(function, converter, key, prepared)
        # Keying by name stops a patch with varying results from using up the recordings of another in the same slot.
        return Patch(function, None, getattr(function, "__qualname__", type(function).__qualname__))

    def _values(self, names: tuple[str, ...]) -> Hashable:
        if names not in self._read:
            values, tensors = flatten({name: self._options[name] for name in names if name in self._options})
            if tensors:
                raise Fallback("the patch reads a tensor from its options")
            self._read[names] = values
        return self._read[names]


def inputs_of(patches: Iterable[Patch]) -> list[Tensor]:
    return [tensor for patch in patches for tensor in patch.prepared.inputs]


def name_of(patch: Any) -> str:
    return getattr(patch, "__name__", type(patch).__name__)
