"""Launches Triton kernels by address.

Triton's own launcher asks the driver about each tensor. Under cudaMallocAsync, memory allocated inside a capture is
not mapped yet, so that question fails and takes the process down. Triton passes plain integers on without that check.

Sizes that follow from the picture are never specialised, so a new picture size compiles nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from ..fused import Unfit

HALF = (torch.float16, torch.bfloat16)

compile_only: ContextVar[list[Callable[[], Any]] | None] = ContextVar("compile_only", default=None)
"""While it holds a list, nothing is launched: each launch adds a function that compiles its kernel."""


@cache
def hopper_cores() -> int:
    """The number of multiprocessors if the card is a Hopper, else 0."""
    card = torch.cuda.get_device_properties(torch.cuda.current_device()) if torch.cuda.is_available() else None
    return card.multi_processor_count if card and card.major == 9 else 0


class Kernel:
    def __init__(self, function: Any) -> None:
        self.function = function
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def __call__(self, grid: tuple[int, int, int], *args: Any, **settings: Any) -> None:
        """`settings` are the constexpr parameters, which come last in the signature, and Triton's launch options."""
        if not isinstance(self.function, triton.JITFunction):  # Triton's interpreter
            self.function[grid](*args, **settings)
            return
        if (launches := compile_only.get()) is not None:
            launches.append(partial(self.function.warmup, *args, grid=grid, **settings))
            return
        values, traits = [], [torch.cuda.current_device(), *settings.values()]
        for arg in args:
            if type(arg) is int:
                traits.append((arg == 1, arg % 16 == 0, arg >= 2**31))
            elif isinstance(arg, Tensor):
                dtype, arg = arg.dtype, arg.data_ptr()
                traits.append((dtype, arg % 16 == 0))
            elif type(arg) is not float:
                traits.append((arg.base.dtype, *arg.block_shape))
            values.append(arg)
        key = tuple(traits)
        if key not in self._compiled:
            constexprs = [settings[name] for name in self.function.arg_names[len(args) :]]
            self._compiled[key] = self.function.warmup(*args, grid=grid, **settings), constexprs
        compiled, constexprs = self._compiled[key]
        compiled[grid](*values, *constexprs)


def kernel(*varying: str) -> Callable[[Any], Kernel]:
    """`triton.jit`, with the names of the integers that must not be specialised."""
    return lambda function: Kernel(triton.jit(function, do_not_specialize=varying))


def require(condition: bool) -> None:
    if not condition:
        raise Unfit


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def pixels(x: Tensor) -> Tensor:
    """`x` in channels last, which the image kernels index as rows of channels."""
    return x.contiguous(memory_format=torch.channels_last)
