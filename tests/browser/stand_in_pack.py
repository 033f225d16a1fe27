"""A custom node file for the test server.

It installs tiny stand-ins under the main workflow's model names, and defines nodes that imitate other packs.
"""

import logging
import runpy
import shutil
import time
import uuid
from pathlib import Path

import comfy.model_management
import folder_paths
import nodes
import torch

runpy.run_path(str(Path(__file__).resolve().parents[2] / "__main__.py"))["import_clone"]()

from onediff_comfy.runner import standins  # noqa: E402

for model, stand_in in {
    "checkpoints/sd_xl_base_1.0.safetensors": "tiny_sdxl.safetensors",
    "checkpoints/second.safetensors": "tiny_sdxl.safetensors",
    "checkpoints/a/model.safetensors": "tiny_sdxl.safetensors",
    "checkpoints/b/model.safetensors": "tiny_sdxl.safetensors",
    "controlnet/diffusers_xl_canny_full.safetensors": "tiny_controlnet.safetensors",
}.items():
    target = Path(folder_paths.models_dir, model)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(standins.provide(stand_in), target)
Path(folder_paths.models_dir, "checkpoints/corrupt.safetensors").write_bytes(b"no checkpoint")
standins.draw_picture(Path(folder_paths.get_input_directory(), "example.png"))


class Meddler:
    CATEGORY = "tests"
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "meddle"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "how": (["reload", "fail", "cancel", "replace"],)}}

    def meddle(self, model, how):
        if how == "reload":  # An XY plot does this.
            return nodes.CheckpointLoaderSimple().load_checkpoint("sd_xl_base_1.0.safetensors")[:1]
        model = model.clone()
        if how == "replace":
            model.add_object_patch("diffusion_model._forward", lambda *args, **kwargs: torch.zeros_like(args[0]))
        else:
            model.set_model_output_block_patch({"fail": fail, "cancel": cancel}[how])
        return (model,)


def fail(h, skip, options):
    raise RuntimeError("<img src=x onerror=alert(1)> is no tensor")


def cancel(h, skip, options):
    comfy.model_management.interrupt_current_processing()
    return h, skip


class WaitForCancel:
    """Blocks the first run that reaches it until that run is cancelled."""

    CATEGORY = "tests"
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "wait"
    has_waited = False

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def wait(self, samples):
        if WaitForCancel.has_waited:
            return (samples,)
        WaitForCancel.has_waited = True
        logging.warning("Waiting for a cancel")
        while True:
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.05)


class SaveAndHandOn:
    """Saves a file and passes its latent on, like a newer Save Latent. With no preview, the page does not resize it."""

    CATEGORY = "tests"
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "save"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def save(self, samples):
        Path(folder_paths.get_output_directory(), uuid.uuid4().hex).touch()
        return (samples,)


class Interpolate:
    """Imitates RIFE, which names a model file and runs that model by itself."""

    CATEGORY = "tests"
    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "interpolate"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"images": ("IMAGE",), "file": (["rife.pth"],), "seconds": ("FLOAT", {})}}

    def interpolate(self, images, file, seconds):
        time.sleep(seconds)
        return (images,)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (Meddler, WaitForCancel, SaveAndHandOn, Interpolate)}
