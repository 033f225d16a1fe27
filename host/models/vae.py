"""The hook into the VAE: a copy of it whose network encodes and decodes through a proxy.

Batching, tiling and the retry after running out of memory stay with ComfyUI.
"""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy.layout import stock_layout
from ...deploy.proxy import shallow
from ...graph.fallback import Fallback
from ..accelerator import Accelerator, or_stock
from ..settings import Settings
from ..weights import residency
from ..weights.version import weight_versions
from . import sd_vae

_ROOM_WITH_ITS_UNET = 60  # The VAE is a thirtieth of SDXL's UNet, which wants twice its own size.


@or_stock("VAE")
def accelerate(vae: Any, settings: Settings) -> Any:
    family = sd_vae.vae()
    if not family.recognises(vae.first_stage_model):
        raise Fallback(f"{type(vae.first_stage_model).__name__} is not Stable Diffusion's kind of VAE")
    accelerator = Accelerator(family, settings, vae.device, vae.vae_dtype)
    clone = copy.copy(vae)
    clone.patcher = residency.copied(vae.patcher, _ROOM_WITH_ITS_UNET)
    network = clone.patcher.model
    clone.first_stage_model = shallow(
        network,
        decode=partial(_run, accelerator, network, "decode", partial(_needs, vae.memory_used_decode)),
        encode=partial(_run, accelerator, network, "encode", partial(_needs, vae.memory_used_encode)),
    )
    return clone


def _needs(estimate: Any, x: Tensor) -> float:
    return len(x) * estimate(x.shape, x.dtype)


def _run(
    accelerator: Accelerator, network: nn.Module, name: str, needs: Any, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    method = getattr(network, name)
    return accelerator.call(
        network,
        method,
        x,
        lambda deployment: stock_layout(method.__func__(deployment.proxy(network), x, *args, **kwargs)),
        partial(method, x, *args, **kwargs),
        version=weight_versions.version(network),
        activations=partial(needs, x),
        needs_graphs=False,
    )
