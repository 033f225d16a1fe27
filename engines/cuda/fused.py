"""The fused operations that the passes insert, as torch reference implementations.

They define what each kernel computes, and they run wherever a kernel does not fit. All accept any strides, and
any sizes that the replaced operations accept: a pass sees one size, but its graph runs at every size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...register_comfy.attention import attend

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


class Unfit(Exception):
    """Raised by a kernel that does not support its arguments, so that the fallback runs. The message says why."""


class Update(NamedTuple):
    """A gated residual update: `gate * x`, where `x` first goes through an RMSNorm if there is a `gamma`."""

    x: Any
    gate: Any
    gamma: Any = None
    eps: float = 0.0


class Modulation(NamedTuple):
    """An adaLN modulation: `norm(x) * (offset + scale) + shift`, with LayerNorm if `centred` and else RMSNorm."""

    centred: bool
    gamma: Any
    eps: float
    offset: float
    scale: Any
    shift: Any


class Heads(NamedTuple):
    """The queries, keys or values of one token stream, which go through an RMSNorm if there is a `gamma`."""

    x: Any
    gamma: Any = None
    eps: float = 0.0


class ConvLayer(NamedTuple):
    """A padded 3x3 convolution in a chain, with the operations around it in the order of these fields."""

    upsamples: bool
    """Whether the input is first doubled by nearest neighbour."""
    weight: Any
    bias: Any
    activation: str = "leaky_relu"
    slope: Any = 1.0
    """The leaky ReLU's slope: a number, or a PReLU's weight."""
    residuals: Sequence[tuple[float, int]] = ()
    """Residual adds. Each `(gain, n)` computes `gain * y + result[n]`, where result 0 is the chain's input."""
    joins: bool = False
    """Whether the next layer reads this one's input and result concatenated, as in a dense block."""
    is_output: bool = False


def last_residual_reads(layers: Sequence[ConvLayer]) -> dict[int, int]:
    """Maps each result that is a residual to the last layer that adds it, after which it can be freed."""
    return {index: number for number, layer in enumerate(layers, 1) for _, index in layer.residuals}


def convolve_chain(x: Tensor, layers: Sequence[ConvLayer]) -> list[Tensor]:
    """Runs a chain of convolutions, and returns the results of the layers marked `is_output`."""
    last_reads = last_residual_reads(layers)
    kept, outputs = {0: x}, []
    for number, layer in enumerate(layers, 1):
        x = F.interpolate(x, scale_factor=2.0) if layer.upsamples else x
        y = F.conv2d(x, layer.weight, layer.bias, padding=1)
        if layer.activation != "leaky_relu":
            y = getattr(F, layer.activation)(y)
        elif isinstance(layer.slope, Tensor):
            y = F.prelu(y, layer.slope)
        elif layer.slope != 1:
            y = F.leaky_relu(y, layer.slope, inplace=True) if layer.slope else y.relu_()
        for gain, index in layer.residuals:
            y = torch.add(kept.pop(index) if last_reads[index] == number else kept[index], y, alpha=gain)
        kept |= {number: y} if number in last_reads else {}
        outputs += [y] * layer.is_output
        x = torch.cat([x, y], 1) if layer.joins else y
    return outputs


def convolve(x: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    return (F.conv2d if x.ndim == 4 else F.conv3d)(x.contiguous(), weight.contiguous(), None, *geometry)


def narrow_convolve(x: Tensor, weight: Tensor) -> Tensor:
    """Convolves a few channels with a large square kernel of odd size, and keeps the image's size."""
    return convolve(x, weight, 1, weight.shape[3] // 2)


def convolve_frames(blank: int, parts: Sequence[Tensor], weight: Tensor, *geometry: Any) -> Tensor:
    """Convolves a video that consists of `blank` zero frames followed by `parts`."""
    return convolve(F.pad(torch.cat(list(parts), 2), (0, 0, 0, 0, blank, 0)), weight, *geometry)


def mirror_frames(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates `parts` in time, and reflection-pads each frame by one pixel."""
    return F.pad(torch.cat(list(parts), 2), (1, 1, 1, 1, 0, 0), "reflect")


def repeat_channels(x: Tensor, count: int, one_by_one: bool) -> Tensor:
    pixels = x.movedim(1, -1)
    return (pixels.repeat_interleave(count, -1) if one_by_one else pixels.tile(count)).movedim(-1, 1)


def join_channels(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates channels-last images as NHWC, because torch's `cat` has a faster kernel for the last axis."""
    return torch.cat([part.movedim(1, -1) for part in parts], -1).movedim(-1, 1)


def merge_axes(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes `x` into a channels-last video."""
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last_3d)
    out.view(x.shape).copy_(x)
    return out


def pointwise(x: Tensor, weight: Tensor) -> Tensor:
    """Computes a 1x1 convolution as a GEMM."""
    return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1)).permute(0, 3, 1, 2)


def add_bias(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    residual_bias: Tensor | None,
    slope: float = 1.0,
    gain: float = 1.0,
    out: Tensor | None = None,
) -> Tensor:
    """Computes `leaky_relu(gain * (x + bias) + residual + residual_bias, slope)`.

    `out` is a channels-last tensor that may be used for the result.
    """
    x = _biased(x, bias) if gain == 1 else _biased(x, bias) * gain
    total = x if residual is None else x + _biased(residual, residual_bias)
    return total if slope == 1 else F.leaky_relu(total, slope) if slope else F.relu(total)


def sigmoid_gate(x: Tensor, residual: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    """Returns the gate `sigmoid(x) - offset`, and `(x + residual) * gate`."""
    gate = x.sigmoid() - offset
    return gate, (x + residual) * gate


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + _per_channel(bias, x)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def norm_channels(x: Tensor, bias: Tensor | None, gamma: Tensor, factor: float, eps: float, silu: bool) -> Tensor:
    """L2-normalises `x + bias` over its channels, and multiplies by `factor * gamma`."""
    x = F.normalize(_biased(x, bias), dim=1, eps=eps) * factor * _per_channel(gamma, x)
    return F.silu(x) if silu else x


def norm_pixels(x: Tensor, bias: Tensor | None, eps: float, silu: bool) -> Tensor:
    """Applies a weightless RMSNorm over the channels of `x + bias`."""
    x = F.rms_norm(_biased(x, bias).movedim(1, -1), x.shape[1:2], None, eps).movedim(-1, 1)
    return F.silu(x) if silu else x


def norm_groups(
    x: Tensor,
    bias: Tensor | None,
    shift: Tensor | None,
    groups: int,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    silu: bool,
) -> Tensor:
    """Applies GroupNorm to `x + bias + shift`. `bias` is per channel, and `shift` per image and channel."""
    x = _biased(x, bias)
    x = F.group_norm(x if shift is None else x + shift, groups, gamma, beta, eps)
    return F.silu(x) if silu else x


def norm_rows(x: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns `x + residual` and its LayerNorm."""
    x = x if residual is None else x + residual
    return x, F.layer_norm(x, x.shape[-1:], gamma, beta, eps)


def norm_rows_fp8(
    x: Tensor, residual: Tensor | None, gamma: Tensor, beta: Tensor, eps: float, scale: Tensor
) -> tuple[Tensor, Tensor]:
    total, normal = norm_rows(x, residual, gamma, beta, eps)
    return total, to_fp8(normal, scale)


def modulate(
    x: Tensor, update: Update | None, modulation: Modulation | None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the updated residual stream and its modulated norm. `out` may hold the first of them that is new."""
    if update:
        x = x + update.gate * _rms_norm(update.x, update.gamma, update.eps)
    if not modulation:
        return x, x
    return x, _scaled(_normed(x, modulation), modulation)


def modulate_slices(x: Tensor, slices: Sequence[tuple[slice, Update | None, Modulation | None]]) -> Tensor:
    """Applies a separate update to each slice of rows, or normalises `x` and modulates each slice separately."""
    x = _normed(x, norm) if (norm := slices[0][2]) else x.clone()
    for rows, update, modulation in slices:
        x[rows] = _scaled(x[rows], modulation) if modulation else modulate(x[rows], update, None)[0]
    return x


def _normed(x: Tensor, modulation: Modulation) -> Tensor:
    centred, gamma, eps, *_ = modulation
    return F.layer_norm(x, x.shape[-1:], gamma, None, eps) if centred else F.rms_norm(x, x.shape[-1:], gamma, eps)


def _scaled(x: Tensor, modulation: Modulation) -> Tensor:
    x = x * (modulation.offset + modulation.scale)
    return x if modulation.shift is None else x + modulation.shift


def activate(before: Tensor | None, x: Tensor, kind: str, factor: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Computes `cat([before, activation(x) * factor], -1)`, where the activation is SiLU or tanh GELU.

    The result is written to `out` if the shapes match. The last channels of `out` may alias `x`.
    """
    x = F.silu(x) if kind == "silu" else F.gelu(x, approximate="tanh")
    x = x if factor is None else x * factor
    x = x if before is None else torch.cat([before, x], -1)
    return out.copy_(x) if out is not None and out.shape == x.shape else x


def join_heads(parts: Sequence[Heads], axis: int, rotations: Tensor | None) -> Tensor:
    """Normalises the parts, concatenates them along the token `axis`, and applies RoPE as 2x2 `rotations`."""
    x = torch.cat([_rms_norm(*part) for part in parts], axis)
    return x if rotations is None else _rotated(x, rotations)


def rotate(x: Tensor, gamma: Tensor, eps: float, shape: Sequence[int], rotations: Tensor, in_halves: bool) -> Tensor:
    """Applies RMSNorm, reshapes to heads of `shape`, and applies RoPE to as many channel pairs as `rotations` has.

    Pairs are interleaved, or with `in_halves` take one channel from each half of the rotated channels.
    """
    x, count = _rms_norm(x, gamma, eps).reshape(shape), 2 * rotations.shape[3]
    if not in_halves:
        return torch.cat([_rotated(x[..., :count], rotations), x[..., count:]], -1)
    turned = _rotated(x[..., :count].unflatten(-1, (2, -1)).mT.flatten(-2), rotations)
    return torch.cat([turned[..., ::2], turned[..., 1::2], x[..., count:]], -1)


def _rotated(x: Tensor, rotations: Tensor) -> Tensor:
    pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 1, 2))
    return (rotations * pairs).sum(-1).flatten(-2).to(x.dtype)


def _rms_norm(x: Tensor, gamma: Tensor | None, eps: float) -> Tensor:
    return x if gamma is None else F.rms_norm(x, gamma.shape, gamma, eps)


def geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate)


def linear_geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return geglu(F.linear(x, weight, bias))


def linear_on_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Applies a linear layer to `x` as a matrix. For strided rows, torch fuses the bias into cuBLAS only in 2D."""
    return (
        F.linear(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1]) if x.ndim > 2 else F.linear(x, weight, bias)
    )


def linears(x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    """Computes several projections of one input, such as Q, K and V, which can run as one GEMM."""
    return [F.linear(x, weight) for weight in weights]


def grouped_linear(x: Tensor, addresses: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    return linears(x, *weights)


def two_level_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """Computes `linear(x) + residual`. `out` may be used for the result.

    The two-level kernels accumulate each K-tile in fp16, and the tiles in fp32.
    """
    gemm = linear_on_rows(x, weight, bias)
    return gemm if residual is None else gemm + residual


def two_level_linears(x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    return linears(x, *weights)


def two_level_geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear_geglu(x, weight, bias)


def two_level_convolve(
    x: Tensor,
    weight: Tensor,
    stride: int,
    padding: int,
    bias: Tensor | None,
    residual: Tensor | None,
    residual_bias: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes a convolution followed by `add_bias`. A `residual` requires a `bias`."""
    result = convolve(x, weight, stride, padding)
    return result if bias is None else add_bias(result, bias, residual, residual_bias)


def two_level_convolve_frames(blank: int, parts: Sequence[Tensor], weight: Tensor, *geometry: Any) -> Tensor:
    return convolve_frames(blank, parts, weight, *geometry)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None = None) -> Tensor:
    return attend(q, k, v, mask, scale)


def window_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor, mask: Tensor | None) -> Tensor:
    """Computes attention with a `bias` on the scores. `mask` holds an additive mask for each window of an image."""
    scores = (q if scale == 1 else q * scale) @ k.mT + bias
    if mask is not None:
        scores = (scores.unflatten(0, (-1, mask.shape[1])) + mask).flatten(0, 1)
    return scores.softmax(-1) @ v


def wide_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    """Computes attention whose head dimension is too large for flash attention, as in a VAE."""
    return attention(q, k, v, scale)


def upsample_convolve(x: Tensor, size: Sequence[int] | None, weight: Tensor, quarters: Tensor, bias: Tensor) -> Tensor:
    """Upsamples (nearest) to `size`, or else 2x, and applies a 3x3 convolution. `quarters` derives from `weight`."""
    return F.conv2d(F.interpolate(x, size, None if size else 2.0, mode="nearest"), weight, bias, padding=1)


def to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    """Quantises `x` to fp8. Multiplying the result by the fp32 scalar `scale` dequantises it."""
    return (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def fp8_scale(peak: Tensor) -> Tensor:
    return peak.float().clamp(min=1e-12) / FP8_MAX


def linear_fp8(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    gemm = F.linear(x.float(), weight.float()) * (x_scale * weight_scale)
    return (gemm if bias is None else gemm + bias).to(dtype)


def linear_geglu_fp8(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the GEGLU of an fp8 linear layer, and partial maxima whose maximum is the result's absmax."""
    result = geglu(linear_fp8(x, x_scale, weight, weight_scale, bias, bias.dtype))
    return result, result.abs().amax().float()[None]


def quantize(x: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    scale = fp8_scale(peaks.amax())
    return to_fp8(x, scale), scale
