"""Launches every kernel variant that the GPU would use, and compares it with its torch reference."""

import importlib.util
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...engines.cuda import constants, fused
from ...engines.cuda.kernels import KERNELS, launch
from ...engines.cuda.kernels.checksum import checksum
from ...engines.cuda.kernels.gguf_weights import dequantize
from ...engines.cuda.kernels.wide_attention import has_wide_results
from ...engines.cuda.tunables import CLASSES
from ...graph.fallback import first_line
from ...graph.tree import tensors_in
from ...register_comfy.gguf import BLOCK_SIZES
from ..compare import relative_error

_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-3, fused.FP8: 8e-2}
_HIDDEN_SIZES, _HEAD_DIMS = (320, 640, 1280, 2048, 3072, 8192), (32, 40, 128, 160)

Case = tuple[Any, ...]
"""A fused operation and its arguments."""


@torch.inference_mode()
def check_kernels(device: torch.device) -> tuple[int, list[str]]:
    """Returns the number of kernel calls checked, and a message for each failure."""
    faults, calls = [], list(cases(device))
    for reference, *args in calls:
        first = tensors_in(args)[0]
        name = f"{reference.__name__} on {str(first.dtype).removeprefix('torch.')} of shape {tuple(first.shape)}"
        try:
            error = _error(reference, args)
        except fused.Unfit as refusal:
            faults.append(f"{name} does not fit its kernel: {refusal}")
        except Exception as failure:  # The doctor reports any failure instead of raising it.
            faults.append(f"{name} fails with {type(failure).__name__}: {first_line(failure)}")
        else:
            faults += [] if error <= 1 else [f"{name} is {error:.1f} times as far from torch's result as it may be"]
    return len(calls), faults + check_checksum(device) + check_dequantize(device)


def check_checksum(device: torch.device) -> list[str]:
    """Checks that the checksum kernel, which has no torch reference, is deterministic and covers a span's last bit."""
    data = torch.zeros(4096, dtype=torch.uint8, device=device)
    spans = torch.tensor([[data.data_ptr(), 4096], [data.data_ptr() + 1, 4095]], device=device)
    before, again = checksum(spans), checksum(spans)
    data[-1] = 1
    is_correct = torch.equal(before, again) and (checksum(spans) != before).any(1).all()
    return [] if is_correct else ["checksum does not follow its input"]


def check_dequantize(device: torch.device) -> list[str]:
    """Checks the dequantise kernel against the `gguf` package. Without that package, no GGUF file can be loaded."""
    if importlib.util.find_spec("gguf") is None:
        return []
    import gguf

    from ..standins.gguf_files import random_blocks

    faults = []
    for kind, dtype in itertools.product(BLOCK_SIZES, _dtypes()):
        blocks = random_blocks(kind, 40, 1.0, torch.Generator().manual_seed(0))
        wanted = torch.from_numpy(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind])).flatten()
        found = dequantize(torch.from_numpy(blocks).to(device), kind, dtype)
        if not relative_error(found.float().cpu(), wanted) <= _TOLERANCES[dtype]:
            faults.append(f"dequantize gives wrong values for {kind} in {str(dtype).removeprefix('torch.')}")
    return faults


def _dtypes() -> list[torch.dtype]:
    return [torch.float16, torch.float32, *[torch.bfloat16] * (launch.card().generation >= 80)]


def run_candidates(reference: Any, args: list[Any]) -> list[list[Tensor]]:
    """Returns the outputs of the operation's kernel, or of each of the autotuner's candidates that fits.

    Raises `Unfit` with the reasons if none fits.
    """
    if reference not in CLASSES:
        return [tensors_in(KERNELS[reference](*args))]
    outputs, refusals = [], []
    for settings in CLASSES[reference](*args).tunable.candidates.values():
        try:
            outputs.append(tensors_in(KERNELS[reference](*args, **settings)))
        except fused.Unfit as refusal:
            refusals.append(str(refusal))
    if not outputs:
        raise fused.Unfit("; ".join(dict.fromkeys(refusals)))
    return outputs


def _error(reference: Any, args: list[Any]) -> float:
    """Returns the kernel's largest relative error against the reference, as a multiple of the tolerance."""
    exact = tree_map_only(Tensor, lambda x: x.float() if x.dtype in launch.HALF else x, args)
    errors, results = [], tensors_in(reference(*exact))
    for ours, wanted in (
        pair for found in run_candidates(reference, args) for pair in zip(found, results, strict=True)
    ):
        tolerance = max(_TOLERANCES[ours.dtype], 1.6e-2 if _has_fp8(args) else 0)
        if reference is fused.linear_geglu_fp8 and ours.ndim == 1:  # Compare only the maximum of the partial maxima.
            ours, wanted = ours.max(), wanted.max()
        errors.append(relative_error(ours.float(), wanted.float()) / tolerance)
    return float(torch.tensor(errors).max())


def _has_fp8(args: list[Any]) -> bool:
    return any(tensor.dtype == fused.FP8 for tensor in tensors_in(args))


def cases(device: torch.device) -> Iterator[Case]:
    generation, generator = launch.card().generation, torch.Generator().manual_seed(0)

    def draw(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    for dtype in _dtypes():
        yield from _on_images(partial(draw, dtype))
        yield from _on_tokens(partial(draw, dtype))
        if launch.has_fast_dot(dtype):
            yield from _gemms_and_attention(partial(draw, dtype))
            yield from _two_level(partial(draw, dtype))
        if dtype == torch.float32 and generation >= 80:
            yield from _in_upscalers(partial(draw, dtype))
        if dtype in launch.HALF and generation >= 89:
            yield from _in_fp8(partial(draw, dtype))


def _on_images(draw: Any) -> Iterator[Case]:
    image, weight, channels = draw(2, 80, 5, 7), draw(80, 80, 3, 3) / 27, draw(80)
    yield fused.add_bias, image, channels, draw(2, 80, 5, 7), draw(80)
    yield fused.sigmoid_gate, image, draw(2, 80, 5, 7), 0.5
    yield fused.norm_groups, image, channels, draw(2, 80, 1, 1), 8, draw(80), draw(80), 1e-5, True
    yield fused.upsample_convolve, image, None, weight, constants.quarters(weight), channels
    for width in (24, 48, 96, 192, 384, 640, 1280):
        yield fused.norm_channels, draw(1, width, 3, 5), draw(width), draw(width), 7.0, 1e-12, True


def _on_tokens(draw: Any) -> Iterator[Case]:
    yield fused.geglu, draw(2, 3, 2400)
    for kind in ("silu", "gelu"):
        yield fused.activate, None, draw(2, 3, 1104), kind, draw(2, 3, 1104)
        yield fused.activate, draw(2, 3, 48), draw(2, 3, 1104), kind, None
    for width in _HIDDEN_SIZES:
        x, gamma = draw(2, 3, width), draw(width)
        yield fused.norm_rows, x, draw(2, 3, width), gamma, draw(width), 1e-5
        update = fused.Update(draw(2, 3, width), draw(2, 1, width), gamma, 1e-5)
        modulation = fused.Modulation(True, gamma, 1e-6, 1.0, draw(2, 1, width), draw(2, 1, width))
        yield from ((fused.modulate, x, *parts) for parts in ((update, modulation), (update, None), (None, modulation)))
    for width in _HEAD_DIMS:
        parts, table = [fused.Heads(draw(2, 3, 9, width), draw(width), 1e-6)], draw(1, 3, 1, width // 2, 2, 2)
        yield from ((fused.join_heads, parts, 1, rotations) for rotations in (None, table, table.float()))
    for width, in_halves in itertools.product((48, 128), (False, True)):
        norm, table = (draw(2, 3, 9 * width), draw(9 * width), 1e-6), draw(1, 3, 9, 16, 2, 2)
        yield from ((fused.rotate, *norm, (2, 3, 9, width), each, in_halves) for each in (table, table.float()))


def _gemms_and_attention(draw: Any) -> Iterator[Case]:
    weights = [draw(80, 128) / 11 for _ in range(3)]
    if not launch.accumulates_in_half(weights[0].dtype):
        yield fused.grouped_linear, draw(2, 77, 128), constants.address_table(*weights), *weights
    on_hopper = launch.hopper_sms()
    for width, keys in [(40, 77), (64, 400), (128, 400), (160, 400)]:
        heads = [draw(2, tokens, 2, width).transpose(1, 2) for tokens in (70, keys, keys)]
        yield from ((fused.attention, *heads, None, mask) for mask in (None, draw(2, 1, 1, keys)))
    if has_wide_results(weights[0].dtype):
        yield fused.wide_attention, draw(1, 1, 5, 264), *draw(2, 1, 1, 2056, 264), None
    for rows in (8, 128 * on_hopper) if on_hopper else ():  # Half tiles, and whole ones.
        yield fused.linear_geglu, draw(rows, 80), draw(256, 80) / 9, draw(256)


def _two_level(draw: Any) -> Iterator[Case]:
    sms = launch.card().sms
    x, weight, bias = draw(128 * sms, 64), draw(128, 64) / 8, draw(128)
    yield fused.two_level_linear, x, weight, bias, draw(128 * sms, 128)
    yield fused.two_level_geglu, x, weight, bias
    for channels in (64, 96) if x.dtype == torch.bfloat16 else (64,):
        image, weight = draw(sms, channels, 8, 16), draw(128, channels, 3, 3) / 24
        yield fused.two_level_convolve, image, weight, 1, 1, bias, None, None


def _in_upscalers(draw: Any) -> Iterator[Case]:
    yield fused.window_attention, *draw(3, 4, 2, 72, 30), 0.2, draw(1, 2, 72, 72), draw(1, 2, 1, 72, 72)
    first = fused.ConvLayer(False, draw(32, 32, 3, 3) / 17, draw(32), slope=0.2, joins=True)
    last = fused.ConvLayer(False, draw(32, 64, 3, 3) / 24, draw(32), residuals=[(0.2, 0)], is_output=True)
    if launch.allows_tf32():
        yield fused.convolve_chain, draw(2, 32, 9, 15), [first, last]
        widen, keep = (fused.ConvLayer(False, draw(48, inputs, 3, 3) / 20, draw(48)) for inputs in (32, 48))
        yield fused.convolve_chain, draw(1, 32, 9, 15), [widen, keep._replace(is_output=True)]


def _in_fp8(draw: Any) -> Iterator[Case]:
    for width in _HIDDEN_SIZES:
        gamma, beta = draw(width), draw(width)
        yield fused.norm_rows_fp8, draw(3, width), None, gamma, beta, 1e-5, constants.norm_scale(gamma, beta)
    x, weight = draw(48, 80), draw(256, 80) / 9
    yield fused.quantize, x, x.abs().amax(1).float()
    scale = fused.fp8_scale(x.abs().max())
    operands = fused.to_fp8(x, scale), scale, constants.weight_fp8(weight), constants.weight_scale(weight), draw(256)
    if launch.hopper_sms():
        yield fused.linear_geglu_fp8, *operands
