"""Finds a block's weights for each call, and detects when they have left the addresses that its captures read."""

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
    """Tracks the addresses and layouts of one block's weights.

    `params` are the tensors registered on the modules, buffers included. The `WeightSource` may substitute others for
    graphs to read. No large parameter is held here, since that would keep its memory after ComfyUI frees it.
    """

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
        """How often the weights were located: once per version, and whenever a parameter moved within one."""
        self.names: list[str] = []
        self._slots: list[tuple[nn.Module, str]] = []
        tables = []
        for path, module in modules.items():
            state = vars(module)
            further = {f"{name}.": state[name] for name in dicts if isinstance(state.get(name), dict)}
            tables += [*_TABLES(state), *further.values()]
            items = [(prefix + str(key), param) for prefix, table in further.items() for key, param in table.items()]
            for name, param in chain(module._parameters.items(), module._buffers.items(), items):
                if isinstance(param, Tensor):
                    _check(source.in_use((module, name), param), device)
                    self.names.append(f"{path}.{name}".lstrip("."))
                    self._slots.append((module, name))
        self.devices = {device} if self.names else set()
        self._tables = Contents(tables)
        entries = self._tables.now() or []
        self._types, self._present = list(map(type, entries)), [isinstance(entry, Tensor) for entry in entries]
        tensors = list(compress(entries, self._present))
        self._param_addresses, tensors = _addresses(tensors), self._locate(tensors)
        self._addresses, self._layouts = _addresses(tensors), _layouts(tensors)
        self.structure = intern((tuple(self.names), self._layouts))

    def now(self, version: Hashable) -> list[Tensor] | None:
        """Returns the tensors that graphs read, or None if an address or a layout has changed.

        A weight gets another layout at its old address only by being freed and loaded again, which changes `version`.
        """
        if (params := self._params()) is None:
            return None
        if version is not None and version == self._version and _addresses(params) == self._param_addresses:
            return self._held or self._merged(params)
        tensors = self._locate(params)
        if _addresses(tensors) != self._addresses or _layouts(tensors) != self._layouts:
            return None
        self._version, self._param_addresses = version, _addresses(params)
        return tensors

    def refresh(self, positions: Iterable[int]) -> None:
        if pairs := [self.copied[at] for at in positions if at in self.copied]:
            with torch.inference_mode():
                torch._foreach_copy_([copy for _, copy in pairs], [param for param, _ in pairs])

    def placed(self) -> list[Tensor]:
        """Returns the tensors that `now` last returned, without checking them."""
        return self._held or self._merged(self._params() or [])

    def in_use(self) -> list[tuple[str, Tensor]]:
        """Returns the tensors that the block's eager code reads, with their names."""
        return list(zip(self.names, map(self.source.in_use, self._slots, self._params() or []), strict=True))

    def _params(self) -> list[Tensor] | None:
        entries = self._tables.now()
        if entries is None or list(map(type, entries)) != self._types:
            return None
        return list(compress(entries, self._present))

    def _locate(self, params: list[Tensor]) -> list[Tensor]:
        self.loads += 1
        self._lasting = self.source.lasting(self._slots, params)
        tensors = self._merged(params)
        self.copied = {
            at: (params[at], copy)
            for at, copy in enumerate(self._lasting or ())
            if copy is not None and self.source.in_use(self._slots[at], params[at]) is params[at]
        }
        """By position, each small parameter that graphs read from a static buffer, paired with that buffer."""
        self.refresh(self.copied)
        self._held = tensors if self._lasting and not any(each is None for each in self._lasting) else None
        return tensors

    def _merged(self, params: list[Tensor]) -> list[Tensor]:
        if self._lasting is None:
            return params
        return [tensor if lasting is None else lasting for lasting, tensor in zip(self._lasting, params, strict=True)]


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
