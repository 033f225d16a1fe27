"""The fusion passes. Each looks only at the recorded graph, so it applies to any model that has the pattern."""

from functools import partial

from torch import fx

from . import (
    activations,
    causal,
    chains,
    heads,
    images,
    modulation,
    strips,
    tidy,
    tokens,
    videos,
    windows,
    writes,
)
from .two_level import Wins

CLEANUPS = (tidy.free_layouts, tidy.drop_neutral_operands, tidy.drop_copies, tidy.narrow_norms)
FUSIONS = (
    strips.join_norm_chunks,
    strips.join_convolution_strips,
    causal.release_sizes,
    causal.activate_before_reshaping,
    causal.fold_zero_padding,
    causal.fold_still_frames,
    causal.repeat_frames_in_channels_last,
    images.fold_upsampling,
    images.split_convolutions,
    videos.split_video_convolutions,
    tidy.take_sizes_early,
    videos.fuse_earlier_frames,
    videos.fuse_mirrored_edges,
    videos.keep_channels_last,
    images.fuse_residuals,
    videos.fuse_channel_norms,
    videos.fuse_pixel_norms,
    images.fuse_group_norms,
    images.fuse_rectifiers,
    images.fuse_scaled_residuals,
    images.fuse_sigmoid_gates,
    images.join_channels,
    heads.fuse_rotations,
    heads.fuse_other_rotations,
    heads.join_values,
    heads.fuse_head_norms,
    modulation.fuse_slices,
    modulation.fuse_gated_sums,
    modulation.fuse_modulated_norms,
    modulation.fuse_kitchens_norms,
    modulation.merge_sums_into_norms,
    modulation.fuse_activations,
    tokens.fuse_layer_norms,
    tokens.fuse_geglu,
    tokens.merge_projections,
    tokens.fuse_attention,
    windows.fuse_window_attention,
)
FINISHING = (writes.chain_writes, activations.activate_in_place)
"""Passes that introduce in-place writes, and so run after all others."""


def fuse(graph: fx.Graph, wins: Wins) -> None:
    for apply in (*CLEANUPS, partial(chains.take_chains, wins=wins), *FUSIONS):
        apply(graph)


def finish(graph: fx.Graph) -> None:
    for apply in FINISHING:
        apply(graph)
