"""A call of a block whose layers keep their state in a dict that is keyed by the layers, as in SeedVR2's VAE."""

from typing import Any

from torch import Tensor, nn

from ..graph.recorder import Recorder
from .call import EDITS_ITS_ARGUMENTS, Call, OnBreak


def keyed_state_or_plain_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Returns a `KeyedStateCall` if a keyword argument is a dict keyed by layers, or empty. Otherwise a `Call`."""
    for name, value in kwargs.items():
        if type(value) is dict and all(isinstance(key, nn.Module) for key in value):
            return KeyedStateCall(module, args, kwargs, name)
    return Call(module, args, kwargs)


class _CopyingTable(dict[Any, Any]):
    """A dict that clones stored tensors. An entry is often a view, which would keep a whole activation alive."""

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value.clone() if isinstance(value, Tensor) else value)


class KeyedStateCall(Call):
    """A call that makes the state entries of the block's layers inputs and outputs of its recording, keyed by path."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> None:
        self._name, self._table, self._layers = name, kwargs[name], dict(module.named_modules())
        super().__init__(module, args, kwargs | {name: self._by_path(self._table)})

    def _by_path(self, table: dict[Any, Any]) -> dict[str, Any]:
        return {path: table[layer] for path, layer in self._layers.items() if layer in table}

    def run(self, on_break: OnBreak, recorder: Recorder | None) -> Any:
        table = _CopyingTable({self._layers[path]: value for path, value in self.kwargs[self._name].items()})
        result = self.module(*self.args, **self.kwargs | {self._name: table})
        entries = self._by_path(table)
        if recorder and len(entries) != len(table):
            recorder.fall_back(EDITS_ITS_ARGUMENTS)
        return result, entries

    def resume(self, on_break: OnBreak) -> Any:
        return self.module(*self.args, **self.kwargs | {self._name: self._table})

    def finish(self, outcome: Any) -> Any:
        for layer in self._layers.values():
            self._table.pop(layer, None)
        self._table.update((self._layers[path], value) for path, value in outcome[1].items())
        return outcome[0]
