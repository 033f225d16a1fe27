"""Declares a kernel's parameter types and variants. Only declared variants are compiled.

A parameter's annotation is its type, in which `{T}` and the like come from the variant. Every pointer is aligned to
16 bytes. Sizes that depend on the image are runtime integers, so one variant serves every size.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

Tensor, Other = tl.constexpr("*{T}"), tl.constexpr("*{U}")
Floats, Addresses, Bytes = tl.constexpr("*fp32"), tl.constexpr("*i64"), tl.constexpr("*u8")
Halves = tl.constexpr("*fp16")
Int, Float = tl.constexpr("i32"), tl.constexpr("fp32")
Width, Stride = tl.constexpr("i32/8"), tl.constexpr("i64/8")
"""Integers that must be multiples of 8, which lets a kernel use 16-byte loads."""
Channels = tl.constexpr("i32/{VECTOR}")
"""An element count that must span a multiple of 16 bytes of `T`, which is 4 values in fp32."""

HALF, FP8 = ("fp16", "bf16"), "fp8e4nv"
FLOATS = (*HALF, "fp32")

Variant = dict[str, Any]
"""A variant's dtypes, followed by the settings that a launch passes: constexpr parameters and Triton's options."""


class Source(NamedTuple):
    function: Any
    types: dict[str, str]
    variants: list[Variant]
    targets: Sequence[int]
    """The compute capabilities to compile for. A GPU loads the newest one that does not exceed its own."""


SOURCES: dict[str, Source] = {}


def variants(**choices: Any) -> list[Variant]:
    """Returns the Cartesian product of `choices`. A choice that is not a tuple has a single value."""
    columns = [choice if isinstance(choice, tuple) else (choice,) for choice in choices.values()]
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*columns)]


def kernel(*groups: Iterable[Variant], targets: Sequence[int] = (75, 80)) -> Callable[[Any], Any]:
    def declare(function: Any) -> Any:
        annotations = function.__annotations__
        types = {name: annotations.pop(name).value for name, kind in [*annotations.items()] if kind is not tl.constexpr}
        SOURCES[function.__name__] = Source(triton.jit(function), types, [*itertools.chain(*groups)], targets)
        return SOURCES[function.__name__].function

    return declare
