"""Describes the part of ComfyUI's weight loader that runs inside a block: its callees and its critical section.

`cast_bias_weight` pins a layer's pages, marks them as uploaded and only then merges the LoRAs. An exception in between
would leave the pages pinned permanently, and an unpatched weight marked as current.
"""

from types import FrameType
from typing import Any

from torch import nn

from ...graph.stops import CriticalSection
from ...register_comfy import gguf
from .layers import weight_functions

_CAST, _UNCAST = "cast_bias_weight", "uncast_bias_weight"


class Loading(CriticalSection):
    functions = frozenset([_CAST, _UNCAST])

    def __init__(self) -> None:
        self._pinned: set[int] = set()
        """The ids of paged layers that were cast outside a `with` block, so that an exception would not unpin them."""

    def on_call(self, frame: FrameType) -> None:
        code, local = frame.f_code, frame.f_locals
        layer = local[code.co_varnames[0]] if code.co_argcount else None
        if code.co_name == _UNCAST:
            self._pinned.discard(id(layer))
        elif hasattr(layer, "_v") and _will_be_uncast(frame):
            self._pinned.add(id(layer))

    def is_active(self, frames: list[FrameType]) -> bool:
        return bool(self._pinned) or any(map(self._is_loading, frames))

    def _is_loading(self, frame: FrameType) -> bool:
        code = frame.f_code
        return code.co_name in self.functions or (code.co_name == "__exit__" and _UNCAST in code.co_names)


def _will_be_uncast(cast: FrameType) -> bool:
    return cast.f_back is not None and _UNCAST in cast.f_back.f_code.co_names


def patching_code(layer: nn.Module) -> list[Any]:
    """Returns the functions that merge a layer's LoRAs during its call. Another pack may have replaced them."""
    import comfy.lora
    from comfy.model_patcher import LowVramPatch

    streamed = [vars(layer).get(f"{name}_lowvram_function") for name in ("weight", "bias")]
    mergers = [each for each in (*weight_functions(layer), *streamed) if isinstance(each, LowVramPatch)]
    patches = [patch for each in mergers for patch in each.patches.get(each.key, ())]
    patches += [patch for weight in layer._parameters.values() for patch in gguf.patches_of(weight)]
    called = [each for patch in patches for each in (getattr(patch[1], "calculate_weight", None), patch[4]) if each]
    return [comfy.lora.calculate_weight, *called] if patches else []
