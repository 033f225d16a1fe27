"""In-memory models with seeded weights, for every family that ComfyUI supports.

The names exported here can be imported before ComfyUI starts. The modules `building` and `nodes` cannot.
"""

from .denoisers import DENOISERS, NOT_BUILT
from .entries import Denoiser, Vae
from .prompts import decoding, encoding, sampling, upscaling
from .upscalers import UPSCALERS, UPSCALERS_NOT_BUILT
from .vaes import VAES, VAES_NOT_BUILT

__all__ = [
    "DENOISERS",
    "NOT_BUILT",
    "UPSCALERS",
    "UPSCALERS_NOT_BUILT",
    "VAES",
    "VAES_NOT_BUILT",
    "Denoiser",
    "Vae",
    "decoding",
    "encoding",
    "sampling",
    "upscaling",
]
