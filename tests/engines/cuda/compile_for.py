"""Compiles every kernel for a card that need not be present, and prints their names."""

import contextlib
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

TESTS = Path(__file__).parents[2]
HOPPER_ONLY = "triton.tools.tensor_descriptor"
SHARED_MEMORY = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def main(capability, dtype):
    sys.path.insert(0, str(TESTS))
    if capability != 90:
        sys.modules[HOPPER_ONLY] = None  # Triton 3.3 lacks it, and the kernels must import there too.
    runpy.run_path(str(TESTS.parent / "__main__.py"))["import_clone"]()
    from onediff_comfy.engines.cuda import fused
    from onediff_comfy.engines.cuda.kernels import KERNELS, launch
    from support.kernel_cases import cases, fp8_cases

    if capability != 90:
        del sys.modules[HOPPER_ONLY]
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    launch.card = lambda: SimpleNamespace(major=capability // 10, multi_processor_count=3)
    launch.compile_only.set(launches := [])
    for plain, args in [*cases(dtype, "cpu").values(), *(fp8_cases(dtype, "cpu").values() if capability >= 89 else ())]:
        with contextlib.suppress(fused.Unfit):
            KERNELS[plain](*args)
    for warm_up in launches:
        compiled = warm_up()
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY[capability], compiled.name
        assert "tt.dot" not in compiled.asm["ttir"] or "mma" in compiled.asm["ptx"], "the tensor cores are idle"
        print(compiled.name)


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]))
