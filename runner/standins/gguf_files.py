"""Writes seeded weights as a GGUF file, for tests and benchmarks. It needs the `gguf` package.

That package cannot quantise to the K types, so a quantised matrix is random bytes, with scales chosen to give the usual
standard deviation.
"""

import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import gguf
import numpy
import torch

_SCALES: dict[str, dict[int, float]] = {
    "Q8_0": {0: 1}, "Q4_0": {0: 1}, "Q5_0": {0: 1}, "IQ4_NL": {0: 1}, "IQ4_XS": {0: 1}, "Q3_K": {108: 1},
    "Q6_K": {208: 1}, "Q4_1": {0: 1, 2: -7.5}, "Q5_1": {0: 1, 2: -15.5}, "Q2_K": {80: 1, 82: 1.5},
    "Q4_K": {0: 1, 2: 7.5}, "Q5_K": {0: 1, 2: 15.5},
}  # fmt: skip
"""For each type, the byte offsets of a block's fp16 scales, with relative values that centre the block on zero."""
_DISTINCT_BLOCKS = 10007


def write_gguf(
    path: Path, architecture: str, shapes: Mapping[str, tuple[int, ...]], type_of: Callable[[str], str]
) -> None:
    """Writes the file. `type_of` gives each matrix's type; one that does not divide into whole blocks is F16."""
    from .weights import draw  # This import needs a running ComfyUI.

    writer, generator = (
        gguf.GGUFWriter(path, architecture),
        torch.Generator().manual_seed(zlib.crc32(path.name.encode())),
    )
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[type_of(name) if len(shape) > 1 else "F32"]
        values, _ = gguf.GGML_QUANT_SIZES[kind]
        if math.prod(shape) % values:
            kind = gguf.GGMLQuantizationType.F16
        if kind.name in _SCALES:
            data = random_blocks(kind.name, math.prod(shape) // values, math.prod(shape[1:]) ** -0.5, generator)
        else:
            data = gguf.quants.quantize(draw(name, shape, generator).reshape(-1, *shape[-1:]).numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape or [1]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind: str, count: int, deviation: float, generator: torch.Generator) -> numpy.ndarray:
    """Returns `count` random quantised blocks as rows of bytes. `deviation` is their standard deviation."""
    shape = min(count, _DISTINCT_BLOCKS), gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    signs = torch.randint(2, shape[:1], generator=generator) * 2.0 - 1

    def with_scale(scale: float) -> numpy.ndarray:
        for offset, factor in _SCALES[kind].items():
            blocks.view(torch.float16)[:, offset // 2] = signs * factor * scale
        return blocks.numpy()

    sample = gguf.quants.dequantize(with_scale(1)[:256], gguf.GGMLQuantizationType[kind])
    return with_scale(deviation / float(sample.std()))[torch.randint(shape[0], (count,), generator=generator).numpy()]
