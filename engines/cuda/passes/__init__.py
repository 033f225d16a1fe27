"""Fusions. Each looks only at the recorded graph, so it serves any model that has the pattern."""

from torch import fx

from . import images, tidy, tokens

_PASSES = (
    tidy.free_layouts,
    tidy.drop_unit_factors,
    images.fold_upsampling,
    images.split_convolutions,
    images.fuse_residuals,
    images.fuse_group_norms,
    tokens.fuse_layer_norms,
    tokens.fuse_geglu,
    tokens.merge_projections,
    tokens.fuse_attention,
)


def fuse(graph: fx.Graph) -> None:
    for apply in _PASSES:
        apply(graph)
