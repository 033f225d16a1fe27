"""`--stand-ins`: replaces a workflow's checkpoints, ControlNets, LoRAs and upscalers with seeded weights."""

import re
import string
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .. import standins
from ..model_files import ModelFile, model_files
from ..result import Prompt, is_link

TINY_SIDE = 256
"""The longest image side with tiny stand-ins, which are meant for a quick run on any machine."""

_VAE_OUTPUT = 2
_REPLACED = ("checkpoints", "controlnet", "loras", "upscale_models")
_SCALE = re.compile(r"(?<!\d)([1248])x|x([1248])(?!\d)", re.IGNORECASE)
_FAMILIES_BY_FILE_NAME = {
    "refiner": "refiner",
    "ssd.?1b": "ssd1b",
    "svd": "svd",
    "xl.*inpaint|inpaint.*xl": "sdxl_inpaint",
    "xl": "sdxl",
    "inpaint": "sd15_inpaint",
    r"v1.?5|sd.?1.?5": "sd15",
    r"v2.?1|sd.?2": "sd2",
}


def model_inputs(prompt: Prompt) -> list[ModelFile]:
    """Returns the prompt's model files for which stand-ins exist."""
    return [file for file in model_files(prompt) if file.folder in _REPLACED]


def missing_models(prompt: Prompt) -> list[str]:
    import folder_paths

    return [file.name for file in model_inputs(prompt) if not folder_paths.get_full_path(file.folder, file.name)]


def substitute(prompt: Prompt, size: str, fixed: Collection[tuple[str, str]], temp: Path) -> None:
    """Rewrites `prompt` in place to use stand-ins, except for the `fixed` inputs. Distinct files stay distinct."""
    models = model_inputs(prompt)
    checkpoints = {file.node: file.name for file in models if file.folder == "checkpoints"}
    seen: dict[str, list[str]] = {}
    for file in models:
        if (file.node, file.input) not in fixed:
            stem = f"{size}_{_kind(file, prompt, checkpoints)}"
            names = seen.setdefault(stem, [])
            if file.name not in names:
                names.append(file.name)
            letter = string.ascii_lowercase[names.index(file.name) % 26]
            prompt[file.node]["inputs"][file.input] = f"{stem}{'' if letter == 'a' else '_' + letter}.safetensors"

    for node_id, node in prompt.items():
        if node["class_type"] == "LoadImage" and (node_id, "image") not in fixed:
            _replace_missing_picture(node["inputs"], temp)
        elif node["class_type"] == "VAELoader" and (node_id, "vae_name") not in fixed and checkpoints:
            _relink(prompt, node_id, [next(iter(checkpoints)), _VAE_OUTPUT])
        elif node["class_type"] == "EmptyLatentImage" and size == "tiny":
            _shrink(node["inputs"], [side for side in ("width", "height") if (node_id, side) not in fixed])


def _kind(file: ModelFile, prompt: Prompt, checkpoints: dict[str, str]) -> str:
    """Returns the part of a stand-in's name between its size and its letter, such as "sdxl_lora"."""
    if file.folder == "checkpoints":
        return _family(file.name)
    if file.folder == "upscale_models":
        match = _SCALE.search(file.name)
        return f"upscaler_x{match[1] or match[2] if match else 4}"
    # A LoRA must match the checkpoint that it patches, and a ControlNet the first checkpoint, whatever their names.
    node_id = file.node
    while node_id not in checkpoints and is_link(link := prompt[node_id]["inputs"].get("model")):
        node_id = link[0]
    family = _family(checkpoints.get(node_id) or next(iter(checkpoints.values()), "")).removesuffix("_inpaint")
    return f"{family}_{'lora' if file.folder == 'loras' else 'controlnet'}"


def _family(file_name: str) -> str:
    matches = (family for pattern, family in _FAMILIES_BY_FILE_NAME.items() if re.search(pattern, file_name.lower()))
    return next(matches, "sdxl")


def _relink(prompt: Prompt, old_source: str, link: list[Any]) -> None:
    for inputs in (node["inputs"] for node in prompt.values()):
        inputs.update({key: list(link) for key, value in inputs.items() if is_link(value) and value[0] == old_source})


def _replace_missing_picture(inputs: dict[str, Any], temp: Path) -> None:
    import folder_paths

    if isinstance(inputs.get("image"), str) and not folder_paths.exists_annotated_filepath(inputs["image"]):
        standins.draw_picture(temp / standins.PICTURE)
        inputs["image"] = f"{standins.PICTURE} [temp]"


def _shrink(inputs: dict[str, Any], names: list[str]) -> None:
    sides = {name: inputs[name] for name in names if isinstance(inputs.get(name), int)}
    longest = max(sides.values(), default=0)
    if longest > TINY_SIDE:
        inputs.update({name: max(16, side * TINY_SIDE // longest // 8 * 8) for name, side in sides.items()})
