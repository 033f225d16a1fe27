"""Finds the inputs of a workflow that name model files."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .result import Prompt

_FOLDERS = {
    "ckpt_name": "checkpoints",
    "control_net_name": "controlnet",
    "lora_name": "loras",
    "vae_name": "vae",
    "unet_name": "diffusion_models",
    "clip_name": "text_encoders",
}
_FOLDERS_BY_NODE = {
    ("UpscaleModelLoader", "model_name"): "upscale_models",
    ("CLIPVisionLoader", "clip_name"): "clip_vision",
}
_NUMBER = re.compile(r"_?\d+\Z")  # As in clip_name2 and lora_name_3.


class ModelFile(NamedTuple):
    node: str
    input: str
    name: str
    folder: str
    """The key in ComfyUI's `folder_paths`, such as "checkpoints"."""


def folder_of(class_type: str, input_name: str) -> str | None:
    return _FOLDERS_BY_NODE.get((class_type, input_name)) or _FOLDERS.get(_NUMBER.sub("", input_name))


def model_files(prompt: Prompt) -> Iterator[ModelFile]:
    for node_id, node in prompt.items():
        for key, name in node["inputs"].items():
            # Choices such as "None" and "Baked VAE" have no extension.
            if isinstance(name, str) and "." in name and (folder := folder_of(node["class_type"], key)):
                yield ModelFile(node_id, key, name, folder)
