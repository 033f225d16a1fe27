"""What the old nodes that still have a job do."""

from typing import Any

import folder_paths
import nodes as stock

from ...host import controlnet, unet, vae
from ...host.settings import Boosters, Settings
from ..boosters import deep_cache
from ..schema import Input, choice


def control_net(control_net: Any, node_id: str | None, engine: str = "auto") -> tuple[Any]:
    return (controlnet.accelerate(control_net, Settings(engine, node_id)),)


def model(model: Any, node_id: str | None, custom_booster: Boosters | None = None, engine: str = "auto") -> tuple[Any]:
    return (unet.accelerate(model, Settings(engine, node_id, custom_booster or Boosters())),)


def model_with_deep_cache(model: Any, node_id: str | None, engine: str = "auto", **widgets: int) -> tuple[Any]:
    return (unet.accelerate(model, Settings(engine, node_id, Boosters(deep_cache=deep_cache(**widgets)))),)


def checkpoint_inputs() -> dict[str, Input]:
    return {
        "ckpt_name": choice(folder_paths.get_filename_list("checkpoints"), "The checkpoint to load."),
        "vae_speedup": choice(["disable", "enable"], "Speed up the VAE as well."),
    }


def checkpoint_with_deep_cache(
    ckpt_name: str, vae_speedup: str, node_id: str | None, engine: str = "auto", **widgets: int
) -> tuple[Any, Any, Any]:
    loaded, clip, decoder = stock.CheckpointLoaderSimple().load_checkpoint(ckpt_name)
    if vae_speedup == "enable":
        decoder = vae.accelerate(decoder, Settings(engine, node_id))
    return *model_with_deep_cache(loaded, node_id, engine, **widgets), clip, decoder
