"""Compiles every declared variant of every kernel to PTX, and writes the archive that the pack ships."""

import hashlib
import importlib
import json
import lzma
import os
import runpy
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SOURCE_FILES = sorted((ROOT / "engines/cuda/sources").glob("*.py"))

PTX_VERSIONS = {75: 70, 80: 70, 89: 81, 90: 80}
"""The oldest PTX version for each compute capability. 7.0 is CUDA 11.0's, whose driver torch 2.6 still accepts."""
_OLDEST_WITH = {"bf16": 80, "fp8e4nv": 89}
_TORCH_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp8e4nv": "float8_e4m3fn", "i64": "int64"}
_TORCH_NAMES["u8"] = "uint8"
_TYPE_VARIABLES = ("T", "U", "S")


def digest() -> str:
    """Hashes everything that determines the archive's contents."""
    (triton,) = (
        line for line in (ROOT / "requirements-lock.txt").read_text().splitlines() if line.startswith("triton=")
    )
    texts = [triton, *(file.read_text() for file in (Path(__file__), *SOURCE_FILES))]
    return hashlib.sha256("".join(texts).encode()).hexdigest()


def sources() -> dict[str, Any]:
    for file in SOURCE_FILES:
        importlib.import_module(f"onediff_comfy.engines.cuda.sources.{file.stem}".removesuffix(".__init__"))
    return importlib.import_module("onediff_comfy.engines.cuda.sources.declare").SOURCES


def targets(source: Any, variant: dict[str, Any]) -> list[int]:
    oldest = max(_OLDEST_WITH.get(variant.get(name), 0) for name in _TYPE_VARIABLES)
    return sorted({max(target, oldest) for target in source.targets})


def compiled(name: str, variant: dict[str, Any], target: int) -> tuple[str, int, dict[str, Any]]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    from onediff_comfy.engines.cuda.archive import variant_name

    source, vector = sources()[name], 4 if variant.get("T") == "fp32" else 8
    types = {parameter: kind.format(**variant, VECTOR=vector) for parameter, kind in source.types.items()}
    settings = {key: value for key, value in variant.items() if key not in _TYPE_VARIABLES}
    constants = {key: value for key, value in settings.items() if key.isupper()}
    multiples = {
        at: int(kind.partition("/")[2] or 16) for at, kind in enumerate(types.values()) if {"*", "/"} & set(kind)
    }
    signature = {key: kind.partition("/")[0] for key, kind in types.items()} | dict.fromkeys(constants, "constexpr")
    hints = {(at,): [["tt.divisibility", multiple]] for at, multiple in multiples.items()}
    options = {key: value for key, value in settings.items() if key.islower()} | {"ptx_version": PTX_VERSIONS[target]}
    kernel = triton.compile(
        triton.compiler.ASTSource(source.function, signature, constants, hints), GPUTarget("cuda", target, 32), options
    )
    facts = kernel.metadata
    assert not (facts.global_scratch_size or facts.profile_scratch_size), f"{name} needs scratch memory"
    assert "tt.dot" not in kernel.asm["ttir"] or "mma" in kernel.asm["ptx"], f"{name} leaves the tensor cores idle"
    tensor_maps = [
        {
            "element_type": TMA_DTYPE_DEVICE_TO_HOST[each["elem_type"]],
            "element_size": each["elem_size"],
            "swizzle": each["swizzle"],
            "box": each["block_size"],
        }
        for each in facts.tensordesc_meta or ()
    ]
    elements = [
        kind.removeprefix("tensordesc<").strip("*").partition("[")[0] for kind in types.values() if kind[0] in "*t"
    ]
    lines = (line.partition("//")[0].strip() for line in kernel.asm["ptx"].splitlines())
    build = {
        "ptx": "\n".join(filter(None, lines)) + "\n",
        "threads": 32 * facts.num_warps,
        "shared_memory": facts.shared,
        "parameters": list(types.values()),
        "tensor_maps": tensor_maps,
    }
    return variant_name(name, map(_TORCH_NAMES.get, elements), settings), target, build


def main() -> None:
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # It would name this machine's folders.
    runpy.run_path(str(ROOT / "__main__.py"))["import_clone"]()
    from onediff_comfy.engines.cuda import archive

    jobs = [
        (name, v, target)
        for name, source in sources().items()
        for v in source.variants
        for target in targets(source, v)
    ]
    kernels: dict[str, dict[int, Any]] = {}
    with ProcessPoolExecutor() as pool:
        for variant, target, build in pool.map(compiled, *zip(*jobs, strict=True)):
            kernels.setdefault(variant, {})[target] = build
    archive.FILE.write_bytes(lzma.compress(json.dumps({"digest": digest(), "kernels": kernels}).encode()))
    print(f"{len(kernels)} variants in {len(jobs)} builds: {archive.FILE.stat().st_size >> 10} KiB")


if __name__ == "__main__":
    main()
