"""Converts bf16 operands to fp16 in scratch memory, with power-of-two scales.

Activations are scaled to below 128 and weights to below 2, so that a K-tile of 64 terms cannot overflow fp16.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import launch
from .launch import Kernel, cdiv

_LARGEST_INPUT, _LARGEST_WEIGHT = 128.0, 2.0
_ROWS, _BLOCK = 4, 8192
_rows_to_half, _peaks_of, _images_to_half = Kernel("rows_to_half"), Kernel("peaks_of"), Kernel("images_to_half")


def input_to_half(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the matrix in fp16 and the scale of each row."""
    out, scales = x.new_empty(x.shape, dtype=torch.float16), x.new_empty(len(x), dtype=torch.float32)
    _convert_rows(x, out, scales, _LARGEST_INPUT)
    return out, scales


def weights_to_half(weights: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
    """Returns the equally shaped matrices in fp16 and the scales of all their rows."""
    shape = len(weights), *weights[0].shape
    out, scales = weights[0].new_empty(shape, dtype=torch.float16), weights[0].new_empty(shape[:2], dtype=torch.float32)
    for weight, converted, scale in zip(weights, halves := out.unbind(), scales.unbind(), strict=True):
        _convert_rows(weight, converted, scale, _LARGEST_WEIGHT)
    return halves, scales


def peaks_of(parts: Sequence[Tensor]) -> Tensor:
    """Returns partial maxima whose maximum is the largest finite magnitude in these dense tensors."""
    peaks = parts[0].new_empty((len(parts), 8 * launch.card().sms), dtype=torch.float32)
    for part, peak in zip(parts, peaks.unbind(), strict=True):
        _peaks_of((len(peak), 1, 1), part, peak, part.numel(), BLOCK=4096)
    return peaks


def images_to_half(blank: int, parts: Sequence[Tensor], peaks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `blank` zero images followed by the parts' images in fp16, and their shared scale."""
    counts, size = [blank, *map(len, parts)], parts[0][0].numel()
    out, scale = peaks.new_empty((sum(counts), *parts[0].shape[1:]), dtype=torch.float16), peaks.new_empty(1)
    zeros, *places = out.split(counts)
    zeros.zero_()
    for part, place in zip(parts, places, strict=True):
        _images_to_half(
            (cdiv(size, _BLOCK), len(part), 1),
            part, part.stride(0), peaks, place, scale, size, peaks.numel(), _LARGEST_INPUT, BLOCK=_BLOCK, PEAKS=512,
        )  # fmt: skip
    return out, scale


def _convert_rows(x: Tensor, out: Tensor, scales: Tensor, largest: float) -> None:
    _rows_to_half((cdiv(len(x), _ROWS), 1, 1), x, x.stride(0), out, scales, *x.shape, largest, ROWS=_ROWS, COLUMNS=512)
