"""A fake CUDA driver. Each launch must still find its build in the archive and have aligned arguments."""

import contextlib
import importlib
import pkgutil
import sys

import numpy
import pytest
import torch

from onediff_comfy.engines.cuda import archive, driver, kernels, sources
from onediff_comfy.engines.cuda.kernels import launch


def imitate(monkeypatch, generation):
    """Pretends to have a GPU of this compute capability with three SMs, and unloads all builds for the test."""
    for module in [module for name, module in sys.modules.items() if name.startswith(kernels.__name__)]:
        for kernel in filter(lambda value: isinstance(value, launch.Kernel), vars(module).values()):
            monkeypatch.setattr(kernel, "_loaded", {})
    monkeypatch.setattr(launch, "card", lambda: launch.Card(generation, 3))


def without_a_driver(monkeypatch, on_launch=lambda *args: None):
    """Replaces the driver, and returns the set of launched variants. Call `imitate` first."""
    launched, real, build_for = set(), launch.Kernel.__call__, archive.build_for

    def call(kernel, grid, *args, **settings):
        real(kernel, grid, *args, **settings)
        on_launch(kernel.name, grid, args, settings)

    monkeypatch.setattr(archive, "build_for", lambda variant, card: launched.add(variant) or build_for(variant, card))
    monkeypatch.setattr(driver, "Function", lambda name, build: lambda *args: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    monkeypatch.setattr(launch.Kernel, "__call__", call)
    monkeypatch.setattr(torch, "mm", _multiply)
    return launched


def _multiply(a, b, out_dtype=None):
    """Emulates `torch.mm` with `out_dtype`, which torch supports only on a GPU."""
    return a.to(out_dtype).mm(b.to(out_dtype))


def make_kernels_runnable(monkeypatch):
    """Runs the kernels' sources in Triton's interpreter, as on a Hopper, if there is no GPU."""
    if not torch.cuda.is_available():
        pytest.importorskip("triton")
        imitate(monkeypatch, archive.HOPPER)
        without_a_driver(monkeypatch, _interpret)


def _interpret(name, grid, args, settings):
    from triton.tools.tensor_descriptor import TensorDescriptor

    for module in pkgutil.iter_modules(sources.__path__):
        importlib.import_module(f"{sources.__name__}.{module.name}")
    source, args = sources.declare.SOURCES[name], list(args)
    for position, kind in enumerate(source.types.values()):
        if isinstance(tiles := args[position], launch.Tiles):
            box = [int(side) for side in kind.partition("[")[2].strip("]>").format(**settings).split(",")]
            args[position] = TensorDescriptor(tiles.base, list(tiles.shape), list(tiles.strides), box)
    with _kept_inside(args) if "addresses" not in source.types else contextlib.nullcontext():
        source.function[grid](*args, **settings)


@contextlib.contextmanager
def _kept_inside(args):
    """Asserts that loads and stores stay in bounds. The interpreter tolerates a stray one, but a GPU may not."""
    from triton.runtime.interpreter import InterpreterBuilder

    storages = [getattr(arg, "base", arg).untyped_storage() for arg in args if not isinstance(arg, (int, float))]
    starts, sizes = numpy.array([(each.data_ptr(), each.nbytes()) for each in storages]).T

    def checked(access, mask_position):
        def call(builder, *operands, **options):
            used = operands[0].data[numpy.asarray(operands[mask_position].data, bool)].astype("int64")[:, None]
            assert ((used >= starts) & (used < starts + sizes)).any(1).all(), "a kernel reaches outside its tensors"
            return access(builder, *operands, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name, mask_position in (("create_masked_load", 1), ("create_masked_store", 2)):
            patch.setattr(InterpreterBuilder, name, checked(getattr(InterpreterBuilder, name), mask_position))
        yield
