"""Finds a block's weights for each call, and notices when they have moved away from what its captures read."""

from collections.abc import Hashable, Iterable
from itertools import chain, compress
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from ...graph.fallback import Fallback, Reason
from ..guards.structure import intern
from ..guards.watch import Contents
from .source import WeightSource

PLAIN_TENSORS = (nn.Parameter, Tensor)

_TABLES = itemgetter("_parameters", "_buffers")
_LAYOUT = attrgetter("dtype", "shape", "device")


class Weights:
    """It holds no large tensor of a module's own, which would keep the memory after ComfyUI has let go of it."""

    def __init__(
        self,
        modules: dict[str, nn.Module],
        source: WeightSource,
        version: Hashable,
        device: torch.device,
        dicts: tuple[str, ...] = (),
    ) -> None:
        """Raises `Fallback` at the first weight that a graph cannot read, so an offloaded block costs little."""
        self.source, self._version = source, version
        self.loads = 0
        """How often the modules' own tensors were found anew: with each version, and whenever a small one moved."""
        self.names: list[str] = []
        self._slots: list[tuple[nn.Module, str]] = []
        tables = []
        for path, module in modules.items():
            state = vars(module)
            further = {f"{name}.": state[name] for name in dicts if isinstance(state.get(name), dict)}
            tables += [*_TABLES(state), *further.values()]
            items = [(prefix + str(key), own) for prefix, table in further.items() for key, own in table.items()]
            for name, own in chain(module._parameters.items(), module._buffers.items(), items):
                if isinstance(own, Tensor):
                    _check(source.in_use((module, name), own), device)
                    self.names.append(f"{path}.{name}".lstrip("."))
                    self._slots.append((module, name))
        self.devices = {device} if self.names else set()
        self._tables = Contents(tables)
        entries = self._tables.now() or []
        self._types, self._present = list(map(type, entries)), [isinstance(entry, Tensor) for entry in entries]
        tensors = list(compress(entries, self._present))
        self._own_addresses, tensors = _addresses(tensors), self._locate(tensors)
        self._addresses, self._layouts = _addresses(tensors), _layouts(tensors)
        self.structure = intern((tuple(self.names), self._layouts))

    def now(self, version: Hashable) -> list[Tensor] | None:
        """What graphs read, or None if that is no longer where and as it was.

        A weight gets another layout at its old address only by being freed and loaded again, which changes `version`.
        """
        if (own := self._own()) is None:
            return None
        if version is not None and version == self._version and _addresses(own) == self._own_addresses:
            return self._held or self._merged(own)
        tensors = self._locate(own)
        if _addresses(tensors) != self._addresses or _layouts(tensors) != self._layouts:
            return None
        self._version, self._own_addresses = version, _addresses(own)
        return tensors

    def refresh(self, positions: Iterable[int]) -> None:
        if pairs := [self.copied[at] for at in positions if at in self.copied]:
            with torch.inference_mode():
                torch._foreach_copy_([copy for _, copy in pairs], [own for own, _ in pairs])

    def placed(self) -> list[Tensor]:
        """What `now` gave last."""
        return self._held or self._merged(self._own() or [])

    def in_use(self) -> list[tuple[str, Tensor]]:
        """The tensors that the block's own code reads, by name."""
        return list(zip(self.names, map(self.source.in_use, self._slots, self._own() or []), strict=True))

    def _own(self) -> list[Tensor] | None:
        entries = self._tables.now()
        if entries is None or list(map(type, entries)) != self._types:
            return None
        return list(compress(entries, self._present))

    def _locate(self, own: list[Tensor]) -> list[Tensor]:
        self.loads += 1
        self._lasting = self.source.lasting(self._slots, own)
        tensors = self._merged(own)
        self.copied = {
            at: (own[at], copy)
            for at, copy in enumerate(self._lasting or ())
            if copy is not None and self.source.in_use(self._slots[at], own[at]) is own[at]
        }
        """By position, each small weight that graphs read in a copy, with that copy."""
        self.refresh(self.copied)
        self._held = tensors if self._lasting and not any(each is None for each in self._lasting) else None
        return tensors

    def _merged(self, own: list[Tensor]) -> list[Tensor]:
        if self._lasting is None:
            return own
        return [tensor if lasting is None else lasting for lasting, tensor in zip(self._lasting, own, strict=True)]


def is_plain(value: Any) -> bool:
    return type(value) in PLAIN_TENSORS and value.layout is torch.strided


def elsewhere(device: torch.device) -> Reason:
    return Reason(
        f"its weights are not all on {device}",
        "free some VRAM, or leave out --lowvram",
        summary="Part of this model is kept outside VRAM, and that part keeps its usual speed.",
    )


def _check(weight: Tensor, device: torch.device) -> None:
    if not is_plain(weight):
        raise Fallback(
            f"its weights are {type(weight).__name__} objects, not plain tensors",
            summary="Its loader stores the weights in a form that OneDiff does not support.",
        )
    if weight.device != device:
        raise Fallback(elsewhere(device))


def _addresses(weights: list[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, weights))


def _layouts(weights: list[Tensor]) -> Hashable:
    return tuple(map(Tensor.stride, weights)), tuple(map(_LAYOUT, weights))
