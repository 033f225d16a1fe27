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

from ....graph.layout import CHANNELS_LAST
from ..fused import Unfit

HALF = (torch.float16, torch.bfloat16)

compile_only: ContextVar[list[Callable[[], Any]] | None] = ContextVar("compile_only", default=None)
"""While it holds a list, nothing is launched: each launch adds a function that compiles its kernel."""


@cache
def card() -> Any:
    """torch's description of the GPU, or None under Triton's interpreter."""
    return torch.cuda.get_device_properties(torch.cuda.current_device()) if torch.cuda.is_available() else None


def hopper_cores() -> int:
    """The number of multiprocessors if the card is a Hopper, else 0."""
    return card().multi_processor_count if card() and card().major == 9 else 0


def has_fast_dot(dtype: torch.dtype) -> bool:
    """Before Ampere, `tl.dot` compiles but leaves the tensor cores idle, so the libraries' products are used."""
    return dtype in HALF and (card() is None or card().major >= 8)


def accumulates_in_half(dtype: torch.dtype) -> bool:
    """ComfyUI's `--fast` lets cuBLAS sum in fp16, which on an RTX card is twice as fast as our kernels' fp32."""
    return dtype == torch.float16 and getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)


class Kernel:
    def __init__(self, function: Any) -> None:
        self.function = function
        self._compiled: dict[tuple[Any, ...], tuple[Any, list[Any]] | str] = {}
        """A failure is kept as its message, so that each block does not wait for the compiler again."""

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
            self._compiled[key] = self._compile(grid, args, settings)
        if isinstance(entry := self._compiled[key], str):
            raise RuntimeError(entry)
        compiled, constexprs = entry
        compiled[grid](*values, *constexprs)

    def _compile(
        self, grid: tuple[int, int, int], args: tuple[Any, ...], settings: dict[str, Any]
    ) -> tuple[Any, list[Any]] | str:
        try:
            compiled = self.function.warmup(*args, grid=grid, **settings)
        except Exception as error:  # Triton's own errors quote the source first, and keep the cause apart.
            cause = getattr(error, "error_message", None) or error.__cause__ or error
            return f"Triton {triton.__version__} cannot compile it: {cause}"
        # Triton 3.2 leaves the constexprs out of the launcher's signature.
        return compiled, [settings[name] for name in self.function.arg_names[len(args) : len(compiled.src.signature)]]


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
    return x.contiguous(memory_format=CHANNELS_LAST[x.ndim])


def rows_of(x: Tensor) -> tuple[Tensor, int, int]:
    """`x` as images of tokens whose channels lie side by side, with the strides of an image and of a token."""
    x = x if x.ndim == 3 else x.flatten(1, -2)
    x = x if x.stride(2) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1)
