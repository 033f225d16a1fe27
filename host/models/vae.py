"""Accelerates a VAE by returning a copy with a hooked network, which encodes and decodes through a proxy.

Batching, tiling and the retry after running out of memory stay with ComfyUI.
"""

import copy
from functools import partial
from typing import Any

from torch import Tensor

from ...deploy.layout import stock_layout
from ...graph.fallback import Fallback
from ..accelerator import Accelerator, or_stock
from ..admission import Request
from ..settings import Settings
from ..stack import in_one_chunk
from ..weights.dynamic import is_dynamic
from ..weights.version import weight_version
from . import discover, ltx_vae, sd_vae, wan_vae
from .hooked import Hook, hooked

_NO_NETWORK = "The checkpoint has no VAE, or its loader makes a kind that OneDiff does not support."


@or_stock("VAE")
def accelerate(vae: Any, settings: Settings) -> Any:
    entry, clone = hook(vae, settings), copy.copy(vae)
    clone.first_stage_model = hooked(vae.first_stage_model, entry)
    return clone


def hook(vae: Any, settings: Settings) -> Hook:
    root = getattr(vae, "first_stage_model", None)
    if root is None:
        raise Fallback("it is not one of ComfyUI's own VAEs, or the checkpoint has none", summary=_NO_NETWORK)
    records = (module.vae() for module in (sd_vae, wan_vae, ltx_vae))
    record = next((each for each in records if each.recognises(root)), None)
    if sd_vae.is_fused_by_comfyui(root, vae.device, vae.vae_dtype):
        raise Fallback(
            "ComfyUI already runs this VAE on fused kernels of its own",
            summary="ComfyUI already speeds this VAE up by itself.",
        )
    accelerator = Accelerator(record or discover.family_of(root, "VAE"), settings, vae.device, vae.vae_dtype)
    estimates = {"decode": vae.memory_used_decode, "encode": vae.memory_used_encode}
    estimates = {name: estimate for name, estimate in estimates.items() if hasattr(root, name)}
    return Hook(tuple(estimates), partial(_run, accelerator, is_dynamic(vae.patcher), estimates))


@in_one_chunk
def _run(
    accelerator: Accelerator,
    dynamic: bool,
    estimates: dict[str, Any],
    root: Any,
    name: str,
    method: Any,
    x: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    request = Request(
        root,
        x.new_empty(0, device=kwargs.get("device")),  # Some encoders move the frames to that device in parts.
        weight_version(root),
        dynamic,
        lambda: len(x) * estimates[name](x.shape, x.dtype),
        method=name,
        proxy_method=method if accelerator.family.runs_on_proxy else None,
    )
    with accelerator.running(request) as deployment:
        if not deployment:
            return method(x, *args, **kwargs)
        return stock_layout(method.__func__(deployment.proxy(root), x, *args, **kwargs))
