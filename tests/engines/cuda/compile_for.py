"""Compiles every kernel for a card that need not be present, and prints their names."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

TESTS = Path(__file__).parents[2]
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}


def main(capability, dtype):
    sys.path.insert(0, str(TESTS))
    runpy.run_path(str(TESTS.parent / "__main__.py"))["import_clone"]()
    from onediff_comfy.engines.cuda import kernels
    from support.kernel_cases import cases

    def compile_only(kernel, grid, *args, **settings):
        compiled = kernel.function.warmup(*args, grid=grid, **settings)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY[capability]
        print(compiled.name)

    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    kernels.launch.Kernel.__call__ = compile_only
    kernels.linear_geglu.is_hopper = lambda device: capability == 90
    for plain, args in cases(dtype, "cpu").values():
        kernels.KERNELS[plain](*args)


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]))
