"""The launchers of the fused operations, one per file. The kernels themselves are compiled from `../sources`."""

from collections.abc import Callable
from typing import Any

from ....register_comfy import gguf
from .. import fused
from .activate import activate
from .add_bias import add_bias
from .attention import attention
from .convolve import convolve
from .convolve_chain import convolve_chain
from .convolve_frames import convolve_frames, mirror_frames
from .geglu import geglu
from .gguf_weights import produce_weight
from .grouped_linear import grouped_linear
from .join_heads import join_heads
from .linear_fp8 import linear_fp8
from .linear_geglu import linear_geglu, linear_geglu_fp8
from .modulate import modulate, modulate_slices
from .narrow_convolve import narrow_convolve
from .norm_channels import norm_channels, norm_pixels
from .norm_groups import norm_groups
from .norm_rows import norm_rows
from .quantize import quantize
from .rotate import rotate
from .sigmoid_gate import sigmoid_gate
from .stacked_linears import stacked_linears
from .two_level import (
    two_level_convolve,
    two_level_convolve_frames,
    two_level_geglu,
    two_level_linear,
    two_level_linears,
)
from .upsample_convolve import upsample_convolve
from .wide_attention import wide_attention
from .window_attention import window_attention

KERNELS: dict[Callable[..., Any], Callable[..., Any]] = {
    fused.activate: activate,
    fused.add_bias: add_bias,
    fused.attention: attention,
    fused.convolve: convolve,
    fused.convolve_chain: convolve_chain,
    fused.convolve_frames: convolve_frames,
    fused.geglu: geglu,
    fused.grouped_linear: grouped_linear,
    fused.join_heads: join_heads,
    fused.linear_fp8: linear_fp8,
    fused.linear_geglu: linear_geglu,
    fused.linear_geglu_fp8: linear_geglu_fp8,
    fused.linears: stacked_linears,
    fused.mirror_frames: mirror_frames,
    fused.modulate: modulate,
    fused.modulate_slices: modulate_slices,
    fused.narrow_convolve: narrow_convolve,
    fused.norm_channels: norm_channels,
    fused.norm_groups: norm_groups,
    fused.norm_pixels: norm_pixels,
    fused.norm_rows: norm_rows,
    fused.norm_rows_fp8: norm_rows,
    fused.quantize: quantize,
    fused.rotate: rotate,
    fused.sigmoid_gate: sigmoid_gate,
    fused.two_level_convolve: two_level_convolve,
    fused.two_level_convolve_frames: two_level_convolve_frames,
    fused.two_level_geglu: two_level_geglu,
    fused.two_level_linear: two_level_linear,
    fused.two_level_linears: two_level_linears,
    fused.upsample_convolve: upsample_convolve,
    fused.wide_attention: wide_attention,
    fused.window_attention: window_attention,
    gguf.produce_weight: produce_weight,
}
