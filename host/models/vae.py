"""The seam into the VAE: a copy of it whose network encodes and decodes through a proxy.

Batching, tiling and the retry after running out of memory stay with ComfyUI.
"""

import copy
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...deploy.layout import stock_layout
from ...deploy.proxy import shallow
from ..accelerator import Accelerator
from ..seams import StaysStock, engine_for, or_stock
from ..settings import Settings
from ..weights import residency
from ..weights.version import weight_versions
from .family import vae_cast

_ROOM_WITH_ITS_UNET = 60  # The VAE is a thirtieth of SDXL's UNet, which wants twice its own size.


@or_stock("VAE")
def accelerate(vae: Any, settings: Settings) -> Any:
    from comfy.ldm.modules.diffusionmodules.model import Decoder

    if not isinstance(getattr(vae.first_stage_model, "decoder", None), Decoder):
        raise StaysStock(f"{type(vae.first_stage_model).__name__} is not Stable Diffusion's kind of VAE")
    engine = engine_for(settings, vae.device, vae.vae_dtype, transformers=False)
    accelerator = Accelerator("VAE", settings, engine, vae_cast())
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
    if objection := accelerator.objection(network, method):
        accelerator.stand_aside(objection)
        return method(x, *args, **kwargs)
    with accelerator.deployed(network, weight_versions.version(network), x.device, partial(needs, x)) as deployment:
        return stock_layout(method.__func__(deployment.proxy(network), x, *args, **kwargs))
