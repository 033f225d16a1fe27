"""Finds the patches in `transformer_options` that concern one transformer, and gives each a name that blocks share."""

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
"""The UNet calls these itself. Any other slot, known today or not, may be a block's."""

_IN_EVERY_BLOCK = ("attn", "mlp")
"""The names of ComfyUI's slots inside a transformer's blocks begin so."""

SLOTS = ("patches", "patches_replace")

Site = tuple[str, str, Hashable]


_NOTHING = Prepared(None)


class Patch(NamedTuple):
    function: Callable[..., Any]
    converter: Converter | None = None
    key: Hashable = None
    """All that a recording freezes about it, or for an opaque patch its name."""
    prepared: Prepared = _NOTHING


@functools.cache
def trust() -> Trust:
    """ComfyUI's own code and its libraries for models are trusted, and no other pack's."""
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
    """The slots inside a transformer's blocks that hold an opaque patch."""
    return {
        slot
        for slot, functions in options.get("patches", {}).items()
        if str(slot).startswith(_IN_EVERY_BLOCK) and isinstance(functions, (list, tuple))
        if not all(map(converter_for, functions))
    }


def slots_with(stubs: dict[Site, Callable[..., Any]], block: Any) -> dict[str, Any]:
    """The inverse of `patches_for`: options that hold `stubs` where the patches were.

    Replacements go by the `block`, so a model that does not name its blocks is left to ask for the real table.
    """
    options: dict[str, Any] = {"patches": {}} | ({"patches_replace": {}} if block else {})
    for (kind, slot, place), stub in stubs.items():
        if kind == "patches":
            options[kind].setdefault(slot, []).append(stub)
        else:
            options[kind].setdefault(slot, {})[block + place] = stub
    return options


class Classifier:
    """Tells the converted patches of one call from the opaque ones."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._run = options, current_run()
        # A full graph's key has the prepared values, so what they are made from must not be noted as read.
        self._unnoted = dict(dict.items(options))
        self._read: dict[tuple[str, ...], Hashable] = {}

    def __call__(self, function: Any) -> Patch:
        if converter := converter_for(function):
            with suppress(Fallback):
                prepared = converter.prepared(function, self._unnoted, self._run)
                key = (
                    converter.name,
                    converter.convert,
                    prepared.settings,
                    self._values(converter.reads + prepared.reads),
                )
                return Patch(function, converter, key, prepared)
        # With its name in the key, one patch's odd results cannot use up the recordings of another in the same slot.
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
