"""Which patches go into the graph with their block. Every other patch runs as Python between graph pieces."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

from ..graph.fallback import Fallback
from ..graph.tree import flatten

Convert = Callable[..., Any]


@dataclass(frozen=True)
class Converter:
    name: str
    file: str
    reads: tuple[str, ...]
    exports: tuple[str, ...]
    convert: Convert

    def settings(self, patch: FunctionType) -> Hashable:
        """What `patch` closes over, which a recording freezes. Raises `Fallback` unless it is all plain values."""
        closed = [cell.cell_contents for name, cell in cells(patch).items() if name not in self.exports]
        values, tensors = flatten([closed, patch.__defaults__, patch.__kwdefaults__])
        if tensors:
            raise Fallback(f"{self.name} closes over a tensor")
        return values

    def exported(self, patch: Callable[..., Any]) -> dict[str, Any]:
        return {name: cells(patch)[name].cell_contents for name in self.exports}

    def assigned_since(self, patch: Callable[..., Any], before: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in self.exported(patch).items() if value is not before[name]}


_converters: dict[str, list[Converter]] = {}


def register_patch(
    name: str, *, function: str, file: str, reads: tuple[str, ...] = (), exports: tuple[str, ...] = ()
) -> Callable[[Convert], Convert]:
    """Vouches for a transformer patch, so that its tensor code is recorded.

    The patch is the function whose `__qualname__` is `function`, in a file whose path ends in `file`. The decorated
    converter is called in its place while recording, as `convert(patch, *arguments)`, and not at all on replay.
    `reads` lists the `extra_options` keys that it may look at; each new value is recorded anew. `exports` lists the
    closure variables to which it assigns tensors; they are assigned again after every replay.
    """

    def register(convert: Convert) -> Convert:
        _converters.setdefault(function, []).insert(0, Converter(name, file, reads, exports, convert))
        return convert

    return register


def converter_for(patch: object) -> Converter | None:
    if isinstance(patch, FunctionType):
        for converter in _converters.get(patch.__qualname__, ()):
            source = "/" + patch.__code__.co_filename.replace("\\", "/")
            if source.endswith("/" + converter.file) and cells(patch).keys() >= set(converter.exports):
                return converter
    return None


def assign(patch: Callable[..., Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        cells(patch)[name].cell_contents = value


def cells(patch: Callable[..., Any]) -> dict[str, CellType]:
    return dict(zip(patch.__code__.co_freevars, patch.__closure__ or (), strict=True))
