"""The registry of patches that are recorded with their block. Any other patch runs as Python between subgraphs."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from ..graph.fallback import Fallback
from ..graph.tree import flatten

Convert = Callable[..., Any]


class Prepared(NamedTuple):
    """Everything that a converted patch depends on in one model call."""

    settings: Hashable
    """The values that a recording specialises on. Each new value gets a new recording."""
    inputs: tuple[Tensor, ...] = ()
    """Tensors on the model's device, which are passed to the graph as inputs on every call."""
    reads: tuple[str, ...] = ()
    """The `extra_options` keys that the patch reads, in addition to its converter's `reads`."""
    codes: tuple[CodeType, ...] = ()
    """Code that the patch may run from packs other than its own."""


Prepare = Callable[[Any, Mapping[str, Any], Hashable], Prepared]


@dataclass(frozen=True)
class Converter:
    name: str
    file: str
    reads: tuple[str, ...]
    exports: tuple[str, ...]
    convert: Convert
    prepare: Prepare | None = None

    def prepared(self, patch: Any, options: Mapping[str, Any], run: Hashable) -> Prepared:
        """Returns the patch's `Prepared` for this call. Raises `Fallback` if the patch has to run as Python."""
        return self.prepare(patch, options, run) if self.prepare else Prepared(self.settings(patch))

    def settings(self, patch: FunctionType) -> Hashable:
        """Returns the closure values and defaults of `patch` as a key. Raises `Fallback` unless all are plain."""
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
    name: str,
    *,
    function: str,
    file: str,
    reads: tuple[str, ...] = (),
    exports: tuple[str, ...] = (),
    prepare: Prepare | None = None,
) -> Callable[[Convert], Convert]:
    """Declares that a patch is pure tensor code, so that it is recorded with its block.

    The patch is the function whose `__qualname__` is `function`, in a file whose path ends in `file`. The decorated
    converter is called in its place while recording, as `convert(patch, *arguments)`, and not at all on replay.
    `reads` lists the `extra_options` keys that it may look at; each new value is recorded anew. `exports` lists the
    closure variables to which it assigns tensors; they are assigned again after every replay.

    A callable object is registered by its `__call__`, and needs `prepare(patch, options, run)`. That runs as Python
    once in each model call, and returns a `Prepared` or raises `Fallback`. What it derives may be kept while `run` is
    the same and not None. The converter is then called as `convert(prepared, attend, *arguments)`, where
    `attend(function, q, k, v, heads)` stands for a call of one of ComfyUI's attention functions.
    """

    def register(convert: Convert) -> Convert:
        _converters.setdefault(function, []).insert(0, Converter(name, file, reads, exports, convert, prepare))
        return convert

    return register


def converter_for(patch: object) -> Converter | None:
    function = function_of(patch)
    for converter in _converters.get(getattr(function, "__qualname__", ""), ()):
        fits = converter.prepare or (isinstance(patch, FunctionType) and cells(patch).keys() >= set(converter.exports))
        if fits and _is_in(function.__code__.co_filename, converter.file):
            return converter
    return None


@functools.cache
def _is_in(source: str, file: str) -> bool:
    return ("/" + source.replace("\\", "/")).endswith("/" + file)


def function_of(patch: object) -> Any:
    """Returns the patch itself if it is a function, or else its class's `__call__`."""
    return patch if isinstance(patch, FunctionType) else getattr(type(patch), "__call__", None)  # noqa: B004


def assign(patch: Callable[..., Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        cells(patch)[name].cell_contents = value


def cells(patch: Callable[..., Any]) -> dict[str, CellType]:
    return dict(zip(patch.__code__.co_freevars, patch.__closure__ or (), strict=True))
