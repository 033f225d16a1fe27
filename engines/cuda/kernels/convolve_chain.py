"""Launches a chain of fp32 convolutions on fp16 operands. A feature map that only convolutions read stays in fp16."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from ..fused import ConvLayer, last_residual_reads
from . import launch
from .launch import Kernel, cdiv, pixels, require

ACTIVATIONS = ("leaky_relu", "silu", "mish", "gelu")
PLANE = 32
"""The channels in one plane of a feature map. Only full planes can be concatenated."""

_ROWS = 128
_REGISTERS = {(32, False): 168, (32, True): 255, (16, False): 128, (16, True): 168}
"""The register limit by tile width and fp16 accumulation. Three programs share an SM at 168, and four at 128."""
_to_half, _prepare, _convolve = Kernel("planes_to_half"), Kernel("prepare_layer"), Kernel("dense_convolve")


class _Planes(NamedTuple):
    """A feature map in fp16, with the scale and the absmax of each channel."""

    values: Tensor
    scales: Tensor
    peaks: Tensor

    def after(self, channels: int) -> "_Planes":
        return _Planes(self.values[channels // PLANE :], self.scales[channels:], self.peaks[channels:])


def convolve_chain(x: Tensor, layers: Sequence[ConvLayer], *, in_half: bool = True) -> list[Tensor]:
    """Runs the chain. `in_half` enables fp16 accumulation per K-tile, except in layers as narrow as the final image."""
    batch, channels, height, width = x.shape
    require(launch.allows_tf32(), "TF32 is disabled")
    require(launch.has_fast_dot(torch.float16), "the GPU is older than Ampere")
    require(
        0 < batch * height * width << 2 * sum(each.upsamples for each in layers) < 2**26,
        "the input is empty or too large",
    )
    x, outputs = pixels(x), []
    source = _allocate(x, batch * height * width, channels, layers)
    count, planes = batch * height * width, cdiv(channels, PLANE)
    grid = (min(cdiv(count, _ROWS), cdiv(8 * launch.card().sms, planes)) * planes, 1, 1)
    for stores in (False, True):
        _to_half(grid, x, *source, count * PLANE, count, channels, STORES=stores)
    last_reads = last_residual_reads(layers)
    kept = {0: (x, source.peaks)}
    for number, layer in enumerate(layers, 1):
        columns, is_last = len(layer.weight), number == len(layers)
        require(layer.weight.shape == (columns, channels, 3, 3), "a weight is not 3x3 over all input channels")
        height, width = height << layer.upsamples, width << layer.upsamples
        shape, count = (batch, columns, height, width), batch * height * width
        target = (
            source.after(channels) if layer.joins else _allocate(x, 0 if is_last else count, columns, layers[number:])
        )
        out = None
        if layer.is_output or number in last_reads:
            out = x.new_empty((batch, height, width, 4 * cdiv(columns, 4))).movedim(3, 1)[:, :columns]
        residuals = [kept.pop(index) if last_reads[index] == number else kept[index] for _, index in layer.residuals]
        require(
            all(residual.shape == shape and columns % 4 == 0 for residual, _ in residuals),
            "a residual has another shape, or its channels are not a multiple of 4",
        )
        _launch(layer, source, target, out, residuals, (count, height, width), in_half and columns >= PLANE)
        if out is not None and number in last_reads:
            kept[number] = out, target.peaks
        if out is not None and layer.is_output:
            outputs.append(out)
        source, channels = (source, channels + columns) if layer.joins else (target, columns)
    return outputs


def _allocate(x: Tensor, count: int, channels: int, readers: Sequence[ConvLayer]) -> _Planes:
    """Allocates a feature map, with room for the outputs that the next layers will concatenate to it."""
    planes = cdiv(channels + sum(len(each.weight) for each in takewhile(lambda each: each.joins, readers)), PLANE)
    return _Planes(x.new_empty((planes, count, PLANE), dtype=torch.float16), *x.new_zeros((2, planes * PLANE)).unbind())


def _launch(
    layer: ConvLayer,
    source: _Planes,
    target: _Planes,
    out: Tensor | None,
    residuals: Sequence[tuple[Tensor, Tensor]],
    sizes: tuple[int, int, int],
    in_half: bool,
) -> None:
    weight, (outputs, channels) = layer.weight.contiguous(), layer.weight.shape[:2]
    planes, across = cdiv(channels, PLANE), cdiv(outputs, PLANE)
    halves, columns = source.values.new_empty(across * planes * 9 * PLANE**2), weight.new_empty(across * PLANE * 4)
    (first, first_peaks), (second, second_peaks), *_ = *residuals, (columns, columns), (columns, columns)
    gains = len(residuals), *(*(gain for gain, _ in layer.residuals), 1.0, 1.0)[:2]
    bias = columns if layer.bias is None else layer.bias.contiguous()
    is_learned = isinstance(layer.slope, Tensor)
    slopes, *slope = (layer.slope.contiguous(), layer.slope.numel(), 1.0) if is_learned else (columns, 0, layer.slope)
    _prepare(
        (across * PLANE, 1, 1),
        weight, bias, slopes, source.scales, source.peaks, first_peaks, second_peaks, halves, columns, target.scales,
        outputs, channels, int(layer.bias is not None), *slope, *gains, BLOCK=128,
    )  # fmt: skip
    full = _full_planes(outputs)
    for tiles, tile_width in ((full, PLANE), (across - full, PLANE // 2)):
        if tiles:
            _convolve(
                (cdiv(sizes[0], _ROWS - 2) * tiles, 1, 1),
                source.values, halves, columns, first, second, columns if out is None else out, *target,
                source.values.stride(0), sizes[0] * PLANE, *sizes, planes,
                cdiv(outputs, 4), int(layer.upsamples), ACTIVATIONS.index(layer.activation), *gains,
                int(out is not None), int(target.values.numel() > 0),
                COLUMNS=tile_width, HAS_TAIL=_full_planes(channels) < planes, IN_HALF=in_half,
                maxnreg=_REGISTERS[tile_width, in_half],
            )  # fmt: skip


def _full_planes(channels: int) -> int:
    """Returns the number of planes that are more than half occupied."""
    return cdiv(channels, PLANE // 2) // 2
