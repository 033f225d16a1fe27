"""Estimates the number of tokens in a diffusion model's call from its arguments, before the model has run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

_REFERENCES = ("ref_latents", "ref_latent", "reference_latent", "context_latents", "cond_video_latents")
"""The names under which ComfyUI passes latents that a model appends to its sequence."""
_PATCHIFIED_CHANNELS = 64
"""A latent with at least this many channels has one token per pixel, whatever patch size its model declares."""
_DEFAULT_PATCH_SIZE = 2


def count_tokens(network: nn.Module, x: Tensor, conditioning: Mapping[str, Any]) -> float:
    """Returns the token count of the whole batch, with reference images but without text or a video's audio.

    A UNet counts as a transformer with 2x2 patches.
    """
    shape, *_ = conditioning.get("latent_shapes") or [x.shape]  # ComfyUI flattens video and audio into one tensor.
    shapes = [shape, *(latent.shape for latent in reference_latents(conditioning))]
    return len(x) * sum(math.prod(each[2:]) / _pixels_per_token(network, each[1]) for each in shapes)


def reference_latents(conditioning: Mapping[str, Any]) -> Iterator[Tensor]:
    """Yields the reference images and videos among the keyword arguments of ComfyUI's `apply_model`."""
    for table in (conditioning, *(value for value in conditioning.values() if isinstance(value, dict))):
        for value in map(table.get, _REFERENCES):
            latents = value if isinstance(value, list | tuple) else [value]
            yield from (latent for latent in latents if isinstance(latent, Tensor) and latent.ndim > 2)


def _pixels_per_token(network: nn.Module, channels: int) -> int:
    if channels >= _PATCHIFIED_CHANNELS:
        return 1
    size = vars(network).get("patch_size") or _DEFAULT_PATCH_SIZE
    return math.prod(size) if isinstance(size, Sequence) else size**2
