"""A custom node file for the test server, with a tiny checkpoint and nodes that imitate other packs."""

import runpy
import time
from pathlib import Path

import comfy.model_management
import nodes

runpy.run_path(str(Path(__file__).resolve().parents[2] / "__main__.py"))["import_clone"]()

from onediff_comfy.runner import standins  # noqa: E402

CHECKPOINT = standins.provide("tiny_sdxl.safetensors").name


class AllInOne:
    """A sampler node that loads its own model."""

    CATEGORY = "tests"
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "sample"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",)}}

    def sample(self, latent):
        model, clip, _ = nodes.CheckpointLoaderSimple().load_checkpoint(CHECKPOINT)
        (text,) = nodes.CLIPTextEncode().encode(clip, "a house")
        return nodes.common_ksampler(model, 1, 2, 1.0, "euler", "simple", text, text, latent)


class UntilCancelled:
    CATEGORY = "tests"
    RETURN_TYPES = ("LATENT",)
    FUNCTION = "wait"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT",)}}

    def wait(self, latent):
        while True:
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.01)


NODE_CLASS_MAPPINGS = {"AllInOne": AllInOne, "UntilCancelled": UntilCancelled}
