"""Symbolic sizes, so that one recording serves every image size, batch size and prompt length.

While a block is recorded, `tensor.shape` holds `Size` objects. Arithmetic on them builds an expression. A comparison,
or any use as a plain number, adds a condition (a shape guard), and a replay that violates one raises `Diverged`.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch


class Diverged(Exception):
    """A recording does not fit this call: the sizes take another branch, or a patch returned something else."""


@dataclass(frozen=True)
class Dim:
    """One axis of the tensor, or the `torch.Size`, that has this number in the program."""

    number: int
    axis: int


@dataclass(frozen=True)
class Formula:
    """A function applied to size expressions. With `expect` as its function, it is a condition."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]


Expression = Dim | Formula | int


def free_shape(shape: Sequence[int]) -> tuple[int | None, ...]:
    """Returns `shape` with None for the dynamic axes: the batch, the tokens and the spatial axes.

    Channels stay static, and so does a spatial axis of length 1, because broadcasting treats it differently.
    """
    channels = 2 if len(shape) == 3 else 3 if len(shape) == 6 else 1  # A table of rotations has six axes.
    return tuple([n if axis == channels or n <= min(axis, 1) else None for axis, n in enumerate(shape)])


def dims(expression: Any) -> Iterator[Dim]:
    if type(expression) is Dim:
        yield expression
    elif type(expression) is Formula:
        for operand in expression.operands:
            yield from dims(operand)


def evaluate(expression: Any, values: Mapping[int, Any] | Sequence[Any]) -> Any:
    if type(expression) is Dim:
        value = values[expression.number]
        return getattr(value, "shape", value)[expression.axis]
    if type(expression) is Formula:
        return expression.function(*[evaluate(operand, values) for operand in expression.operands])
    return expression


def expect(found: Any, wanted: Any) -> None:
    if found != wanted:
        raise Diverged


class Size(torch.SymInt):
    """A symbolic integer, or a quotient of such, with its concrete value. The recorder runs operations on the value.

    It derives from `SymInt` because torch's argument parser accepts one for any number.
    """

    def __init__(self, value: Any, expression: Expression, assume: Callable[[Formula], None]) -> None:
        self.value, self.expression, self._assume = value, expression, assume

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Reports the value's type, so that `isinstance` in recorded code takes the same branch as in eager."""
        return type(self.value)

    def specialize(self) -> Any:
        """Returns the concrete value, and adds the condition that it stays the same."""
        self._assume(Formula(expect, (self.expression, self.value)))
        return self.value

    def __index__(self) -> int:
        return operator.index(self.specialize())

    def __int__(self) -> int:
        return (self if type(self.value) is int else self.apply(int, self)).specialize()

    def as_integer_ratio(self) -> Any:
        return self.specialize().as_integer_ratio()

    def __hash__(self) -> int:
        """Raises, because a cache would keep the size beyond the recording. einops then skips its cache."""
        raise TypeError("unhashable type: a symbolic size")

    def __bool__(self) -> bool:
        return self != 0

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Applies `function` to sizes. An integer or a quotient stays symbolic, and any other result is specialised.

        Window attention finds its batch size as `int(windows / (height * width / area))`, which holds at every size.
        """
        if not all(type(operand) in (Size, int, float, bool) for operand in operands):
            return NotImplemented
        result = function(*[o.value if type(o) is Size else o for o in operands])
        formula = Formula(function, tuple(o.expression if type(o) is Size else o for o in operands))
        if type(result) is int or function is operator.truediv:
            return Size(result, formula, self._assume)
        self._assume(Formula(expect, (formula, result)))
        return result


def _install(name: str, function: Callable[..., Any]) -> None:
    setattr(Size, f"__{name}__", lambda size, *others: size.apply(function, size, *others))
    setattr(Size, f"__r{name}__", lambda size, other: size.apply(function, other, size))


for _name in "add sub mul floordiv truediv mod pow lshift rshift and or xor eq ne lt le gt ge neg pos abs".split():
    _install(_name, getattr(operator, f"__{_name}__"))
for _name in "repr str format float round ceil floor trunc divmod rdivmod invert".split():
    setattr(Size, f"__{_name}__", lambda size, *args, name=_name: getattr(size.specialize(), f"__{name}__")(*args))
