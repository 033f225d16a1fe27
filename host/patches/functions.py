"""Records functions that are passed to a block, such as Qwen-Image 2.1's attention closure.

A trusted closure or partial is decomposed: its code goes into the call's key, and the tensors that it holds become
inputs. It is rebuilt around the recorder's values each time the block's code runs. Any other function is a graph break.
"""

import dis
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType
from typing import Any

from ...graph.fallback import Fallback
from ...graph.tree import Constant, flatten
from ...register_comfy.pure_ops import is_pure
from .slots import trust

FUNCTIONS = frozenset([FunctionType, MethodType, BuiltinFunctionType, functools.partial])

_OPTIONS = Constant("transformer_options")
_MAX_DEPTH = 4
"""The nesting limit for functions held by functions. It ends the recursion on a function that refers to itself."""


@dataclass
class Passed:
    """A placeholder for a function among a block's arguments."""

    number: Constant
    """The function's index in `PassedFunctions.originals`."""
    build: Constant | None = None
    """A callable that rebuilds the function from `parts`. If None, the function is a graph break."""
    parts: tuple[Any, ...] = ()


class PassedFunctions:
    """The functions passed to one block call."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self.originals: list[Callable[..., Any]] = []

    def lift(self, value: Any, depth: int = 0) -> Any:
        """Replaces a function by a `Passed`, which a call's key can describe. Other values stay as they are."""
        if type(value) not in FUNCTIONS:
            return _OPTIONS if depth and value is self._options else value
        number = Constant(len(self.originals))
        self.originals.append(value)
        if depth == _MAX_DEPTH or not (recipe := _recipe(value)):
            return Passed(number)
        parts = tuple([self.lift(part, depth + 1) for part in recipe[1]])
        try:
            flatten(parts, integers=[])
        except Fallback:
            return Passed(number)
        return Passed(number, Constant(recipe[0]), parts)


def lower(value: Any, options: dict[str, Any], stub: Callable[[Passed], Any], made: dict[int, Any]) -> Any:
    """Inverts `lift`, using `options`. Stores each rebuilt function and its `Passed` in `made`, keyed by its id."""
    if type(value) is not Passed:
        return options if value is _OPTIONS else value
    if value.build is None:
        function = stub(value)
    else:
        build: Any = value.build.value
        function = build(*[lower(part, options, stub, made) for part in value.parts])
    made[id(function)] = function, Passed(value.number)
    return function


def _recipe(function: Any) -> tuple[Callable[..., Any], list[Any]] | None:
    """Returns a hashable builder of `function` and the builder's arguments, or None if it cannot be traced."""
    if type(function) is BuiltinFunctionType:
        return (_Same(function), []) if is_pure(function) else None
    if type(function) is MethodType or trust().owner(function):
        return None
    if type(function) is functools.partial:
        parts = [function.func, *function.args, *function.keywords.values()]
        return None if vars(function) else (_Partial(tuple(function.keywords)), parts)
    if _is_global(function):
        return _Same(function), []
    if vars(function) or _assigns_to_its_cells(function.__code__):
        return None
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable is still unbound.
        return None
    return _Closure(function), [function.__defaults__, function.__kwdefaults__, *cells]


def _is_global(function: FunctionType) -> bool:
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


@dataclass(frozen=True)
class _Same:
    function: Callable[..., Any]

    def __call__(self) -> Callable[..., Any]:
        return self.function


@dataclass(frozen=True)
class _Partial:
    keywords: tuple[str, ...]

    def __call__(self, function: Callable[..., Any], *parts: Any) -> Callable[..., Any]:
        split = len(parts) - len(self.keywords)
        return functools.partial(function, *parts[:split], **dict(zip(self.keywords, parts[split:], strict=True)))


class _Closure:
    """Rebuilds a closure. Instances compare equal for all functions that come from the same `def`."""

    def __init__(self, function: FunctionType) -> None:
        self._code, self._globals = function.__code__, function.__globals__

    def __hash__(self) -> int:
        return id(self._code)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Closure and self._code is other._code and self._globals is other._globals

    def __call__(self, defaults: Any, keyword_defaults: Any, *cells: Any) -> Callable[..., Any]:
        function = FunctionType(self._code, self._globals, None, defaults, tuple(map(CellType, cells)))
        function.__kwdefaults__ = keyword_defaults
        return function


@functools.cache
def _assigns_to_its_cells(code: CodeType) -> bool:
    """Returns whether `code`, or a function nested in it, assigns to a `nonlocal` variable."""
    steps = (step for step in dis.get_instructions(code) if step.opname in ("STORE_DEREF", "DELETE_DEREF"))
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any(step.argval in code.co_freevars for step in steps) or any(map(_assigns_to_its_cells, inner))
