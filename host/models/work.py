"""Estimates a model's FLOPs per layer, as the layer's weight count times the pixels that it processes."""

import functools
from collections.abc import Collection, Iterable, Mapping

from torch import nn

from ...deploy.report import Work


def by_layer(
    root: nn.Module,
    path: Iterable[str],
    resamplers: Mapping[type, float],
    *,
    pixels: float = 1,
    without_pixels: Collection[str] = (),
) -> Work:
    """Returns the work of each layer. `path` names the submodules in execution order, and the input has `pixels`.

    A resampler multiplies the pixels for its own layers and for all later ones. Layers whose name contains one of
    `without_pixels` work on an embedding and cost next to nothing.
    """
    layers, kinds = [], tuple(resamplers)
    seen: set[nn.Module] = set()
    for part in path:
        try:
            modules = root.get_submodule(part).named_modules(seen, part)
        except AttributeError:  # A ControlNet has no output blocks, and a pack may have replaced any part.
            continue
        for name, module in modules:
            if isinstance(module, kinds):
                pixels *= next(factor for kind, factor in resamplers.items() if isinstance(module, kind))
            weight = module._parameters.get("weight")
            if weight is not None and weight.ndim > 1 and not any(word in name for word in without_pixels):
                layers.append((name, weight.numel() * pixels))
    return _shared(tuple(layers))


@functools.lru_cache(maxsize=16)
def _shared(work: Work) -> Work:
    """Interns `work`, so that the many stored reports of one model share one table."""
    return work
