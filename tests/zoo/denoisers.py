"""The zoo's denoisers, keyed by the name of their class in `comfy.supported_models.models`."""

from .audio_and_3d import AUDIO_AND_3D
from .entries import Denoiser
from .image import IMAGE
from .unets import UNETS
from .video import VIDEO

DENOISERS: dict[str, Denoiser] = UNETS | IMAGE | VIDEO | AUDIO_AND_3D

NOT_BUILT: dict[str, str] = {
    "MiniMaxMusic3": "its 36 blocks of width 2048 are fixed in the code",
    "RT_DETR_v4": "an object detector, which no sampler runs",
    "SAM3": "a segmenter, which no sampler runs",
    "SAM31": "a segmenter, which no sampler runs",
    "DepthAnything3": "a depth estimator, which no sampler runs",
}
