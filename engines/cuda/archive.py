"""The compiled kernels that ship with the pack: JSON in an xz file, whose checksum shows any damage.

The JSON holds the `digest` of the sources and, under `kernels`, each variant's builds by compute capability.
"""

import functools
import json
import lzma
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from ...graph.fallback import Fallback, first_line

FILE = Path(__file__).with_name("kernels.xz")
HOPPER = 90
"""Hopper's compute capability. Builds for it use instructions that no other architecture has."""
_FEW_VARIANTS = 8


class TensorMap(TypedDict):
    """The static fields of a TMA descriptor, as `cuTensorMapEncodeTiled` takes them. `box` is the tile's shape."""

    element_type: int
    element_size: int
    swizzle: int
    box: list[int]


class Build(TypedDict):
    ptx: str
    threads: int
    shared_memory: int
    parameters: list[str]
    """The Triton type of each parameter. `/8` marks an integer that must be a multiple of 8."""
    tensor_maps: list[TensorMap]


def variant_name(kernel: str, dtypes: Iterable[object], settings: Mapping[str, Any]) -> str:
    """Returns a variant's key in the archive. `dtypes` are the dtypes of the tensor arguments."""
    types = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    return " ".join([kernel, *types, *(f"{name}={value}" for name, value in sorted(settings.items()))])


@functools.cache
def contents() -> dict[str, Any]:
    try:
        return json.loads(lzma.decompress(FILE.read_bytes()))
    except (OSError, lzma.LZMAError) as error:
        cause = f"the file of kernels, {FILE}, is missing or damaged: {first_line(error)}"
        raise Fallback(
            cause,
            "install the pack again",
            summary="A file of onediff-comfy is missing or damaged. Install the pack again.",
        ) from None


def builds_for(generation: int) -> list[Build]:
    """Returns every build that this compute capability can run, in the order in which to compile them.

    Kernels with few variants per dtype are the most likely to be needed, so they come first, longest PTX first.
    """
    variants = ((name, build) for name in contents()["kernels"] if (build := build_for(name, generation)))
    builds = [(tuple(word for word in name.split() if "=" not in word), build) for name, build in variants]
    counts = Counter(kernel for kernel, _ in builds)
    builds.sort(key=lambda each: (max(_FEW_VARIANTS, counts[each[0]]), -len(each[1]["ptx"])))
    return [build for _, build in builds]


def build_for(variant: str, generation: int) -> Build | None:
    """Returns the newest build of a variant that a GPU of this compute capability, such as 86, can run."""
    builds = {int(target): build for target, build in contents()["kernels"].get(variant, {}).items()}
    usable = [target for target in builds if target == generation or HOPPER != target < generation]
    return builds[max(usable)] if usable else None
