"""Fusions. Each looks only at the recorded graph, so it serves any model that has the pattern."""

from torch import fx

from . import heads, images, modulation, tidy, tokens

_PASSES = (
    tidy.free_layouts,
    tidy.drop_neutral_operands,
    tidy.drop_copies,
    tidy.narrow_norms,
    images.fold_upsampling,
    images.split_convolutions,
    images.split_video_convolutions,
    images.fuse_earlier_frames,
    images.fuse_residuals,
    images.fuse_channel_norms,
    images.fuse_group_norms,
    images.fuse_rectifiers,
    heads.fuse_rotations,
    heads.join_values,
    heads.fuse_head_norms,
    modulation.fuse_gated_sums,
    modulation.fuse_modulated_norms,
    modulation.fuse_kitchens_norms,
    modulation.merge_sums_into_norms,
    modulation.fuse_activations,
    tokens.fuse_layer_norms,
    tokens.fuse_geglu,
    tokens.merge_projections,
    tokens.fuse_attention,
)


def fuse(graph: fx.Graph) -> None:
    for apply in _PASSES:
        apply(graph)
