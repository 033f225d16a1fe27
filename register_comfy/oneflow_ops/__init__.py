"""The built-in converters. Their parameters have torch's names, because a call may pass any of them by keyword."""

from . import casts, convolution, creation, elementwise, indexing, matrix, normalization, resampling, shapes

__all__ = [
    "casts",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "matrix",
    "normalization",
    "resampling",
    "shapes",
]
