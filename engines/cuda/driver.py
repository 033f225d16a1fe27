"""ctypes bindings to the CUDA driver API, which load and launch our kernels on both Linux and Windows."""

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from .archive import Build, TensorMap
from .fused import Unfit

_FORMATS = {"i32": "i", "i64": "q", "fp32": "f"}
_MAX_DYNAMIC_SHARED_MEMORY, _L2_PROMOTION_128, _PTX, _RELAXED_CAPTURE = 8, 2, 1, 2
_MAX_THREADS = 4
_SCRATCH = 2
"""The number of scratch pointers that Triton appends to each signature. Our kernels do not use them."""

_ahead: dict[tuple[int | None, str], Future[bytes]] = {}
"""Background compilations, keyed by CUDA context and PTX."""


@functools.cache
def library() -> Any:
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    cuda.cuLaunchKernel.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    return cuda


def check(status: int) -> None:
    if status:
        message = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"CUDA error {status}: {(message.value or b'unknown').decode()}")


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets a capturing thread free memory on a stream that is not being captured."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    check(library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)))
    try:
        yield
    finally:
        check(library().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)))


def compile_ahead(builds: Iterable[Build]) -> None:
    """Compiles the builds in order on background threads, while ComfyUI encodes the prompt and uploads weights."""
    context, threads = _context(), min(_MAX_THREADS, (os.cpu_count() or 1) // 2 or 1)
    pool = ThreadPoolExecutor(threads, "onediff_comfy", library().cuCtxSetCurrent, (context,))
    _ahead.update({(context.value, build["ptx"]): pool.submit(_compiled, build["ptx"]) for build in builds})
    pool.shutdown(wait=False)


def _binary(ptx: str) -> bytes:
    """Returns the cubin for `ptx`. If its background compilation has not started, compiles it on this thread."""
    future = _ahead.pop((_context().value, ptx), None)
    return future.result() if future and not future.cancel() else _compiled(ptx)


def _compiled(ptx: str) -> bytes:
    """Compiles PTX with the driver's linker, which caches the cubin on disk.

    Loading the PTX as a module instead would stall every thread's launches while it compiles.
    """
    cuda, text, state = library(), ptx.encode(), ctypes.c_void_p()
    check(cuda.cuLinkCreate_v2(0, None, None, ctypes.byref(state)))
    try:
        check(cuda.cuLinkAddData_v2(state, _PTX, text, ctypes.c_size_t(len(text) + 1), None, 0, None, None))
        start, size = ctypes.c_void_p(), ctypes.c_size_t()
        check(cuda.cuLinkComplete(state, ctypes.byref(start), ctypes.byref(size)))
        return ctypes.string_at(start, size.value)
    finally:
        cuda.cuLinkDestroy(state)


def _context() -> ctypes.c_void_p:
    check(library().cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p())))
    return context


class Function:
    """One build, compiled for the card and loaded into the current context."""

    def __init__(self, name: str, build: Build) -> None:
        module, self._handle = ctypes.c_void_p(), ctypes.c_void_p()
        check(library().cuModuleLoadData(ctypes.byref(module), _binary(build["ptx"])))
        check(library().cuModuleGetFunction(ctypes.byref(self._handle), module, name.encode()))
        check(library().cuFuncSetAttribute(self._handle, _MAX_DYNAMIC_SHARED_MEMORY, build["shared_memory"]))
        self._launch, self._block = library().cuLaunchKernel, (build["threads"], 1, 1, build["shared_memory"])
        kinds = build["parameters"]
        self._tiled = list(zip([at for at, k in enumerate(kinds) if k[0] == "t"], build["tensor_maps"], strict=True))
        formats = [*(each for kind in kinds for each in _formats(kind)), *["P"] * _SCRATCH]
        self._layout = struct.Struct("".join(formats))
        self._buffer = ctypes.create_string_buffer(self._layout.size)
        ends = [struct.calcsize("".join(formats[: count + 1])) for count in range(len(formats))]
        starts = [end - struct.calcsize(each) for end, each in zip(ends, formats, strict=True)]
        self._pointers = (ctypes.c_void_p * len(starts))(*[ctypes.addressof(self._buffer) + at for at in starts])

    def __call__(self, grid: Sequence[int], values: list[Any], stream: int) -> None:
        """Launches the kernel. In `values`, a tensor is an address, and a TMA tensor is (address, shape, strides)."""
        for position, tensor_map in reversed(self._tiled):
            address, shape, strides = values[position]
            values[position : position + 1] = (
                _encoded(address, shape, strides, *_hashable(tensor_map)),
                *shape,
                *strides,
            )
        try:
            self._layout.pack_into(self._buffer, 0, *values, 0, 0)
        except struct.error:
            raise Unfit("a size does not fit in 32 bits") from None
        if status := self._launch(self._handle, *grid, *self._block, stream, self._pointers, None):
            check(status)


def _formats(kind: str) -> list[str]:
    if kind.startswith("tensordesc"):
        axes = kind.count(",") + 1
        return ["128s", *["i"] * axes, *["q"] * axes]
    return ["P" if kind[0] == "*" else _FORMATS[kind.partition("/")[0]]]


def _hashable(tensor_map: TensorMap) -> tuple[int, int, int, tuple[int, ...]]:
    return tensor_map["element_type"], tensor_map["element_size"], tensor_map["swizzle"], tuple(tensor_map["box"])


@functools.lru_cache(maxsize=1024)
def _encoded(
    address: int, shape: Sequence[int], strides: Sequence[int], kind: int, size: int, swizzle: int, box: Sequence[int]
) -> bytes:
    """Encodes a TMA descriptor. The driver lists axes innermost first, and needs a 64-byte aligned buffer."""
    axes, memory = len(shape), ctypes.create_string_buffer(128 + 64)
    start, longs, words = -ctypes.addressof(memory) % 64, ctypes.c_uint64 * axes, ctypes.c_uint32 * axes
    status = library().cuTensorMapEncodeTiled(
        ctypes.byref(memory, start), kind, axes, ctypes.c_void_p(address), longs(*shape[::-1]),
        longs(*[size * stride for stride in strides[-2::-1]]), words(*box[::-1]), words(*[1] * axes),
        0, swizzle, _L2_PROMOTION_128, 0,
    )  # fmt: skip
    check(status)
    return memory.raw[start : start + 128]
