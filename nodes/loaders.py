"""ComfyUI's own loaders, followed by the speed-up."""

from dataclasses import replace
from typing import Any

import folder_paths
import nodes as stock

from ..host.models import controlnet, denoiser, vae
from ..host.settings import Boosters
from .schema import BOOSTER, CATEGORY, ENGINE, NODE_ID, choice
from .speedup import settings


class OneDiffCheckpointLoaderSimple:
    TITLE = "Load Checkpoint - OneDiff"
    DESCRIPTION = "Load Checkpoint and Model Speedup in one node, with VAE Speedup if you enable it."
    CATEGORY = CATEGORY
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")
    OUTPUT_TOOLTIPS = ("The sped-up model.", "The text encoder, as stock.", "The VAE, sped up if that is enabled.")
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "ckpt_name": choice(folder_paths.get_filename_list("checkpoints"), "The checkpoint to load."),
                "vae_speedup": choice(["disable", "enable"], "Whether to speed up the checkpoint's VAE too."),
            },
            "optional": {"custom_booster": BOOSTER, "engine": ENGINE},
            "hidden": NODE_ID,
        }

    def load(self, ckpt_name: str, vae_speedup: str, **inputs: Any) -> tuple[Any, Any, Any]:
        model, clip, autoencoder = stock.CheckpointLoaderSimple().load_checkpoint(ckpt_name)
        model = denoiser.accelerate(model, settings(**inputs))
        if vae_speedup == "enable":
            autoencoder = vae.accelerate(autoencoder, replace(settings(**inputs), boosters=Boosters()))
        return model, clip, autoencoder


class OneDiffControlNetLoader:
    TITLE = "Load ControlNet Model - OneDiff"
    DESCRIPTION = "Load ControlNet Model and ControlNet Speedup in one node."
    CATEGORY = CATEGORY
    RETURN_TYPES = ("CONTROL_NET",)
    OUTPUT_TOOLTIPS = ("The sped-up ControlNet.",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = folder_paths.get_filename_list("controlnet")
        return {
            "required": {"control_net_name": choice(files, "The ControlNet or Control-LoRA to load.")},
            "optional": {"custom_booster": BOOSTER, "engine": ENGINE},
            "hidden": NODE_ID,
        }

    def load(self, control_net_name: str, **inputs: Any) -> tuple[Any]:
        (control_net,) = stock.ControlNetLoader().load_controlnet(control_net_name)
        return (controlnet.accelerate(control_net, settings(**inputs)),)


NODES: dict[str, type] = {node.__name__: node for node in (OneDiffCheckpointLoaderSimple, OneDiffControlNetLoader)}
