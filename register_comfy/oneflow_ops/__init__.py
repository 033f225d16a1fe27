"""The built-in torch-to-OneFlow converters. They use torch's parameter names, since calls may pass keywords."""

from . import casts, convolution, creation, elementwise, indexing, matmul, normalization, resampling, shapes

__all__ = [
    "casts",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "matmul",
    "normalization",
    "resampling",
    "shapes",
]
