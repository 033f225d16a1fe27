"""`--stand-ins`: puts seeded weights in the place of a workflow's checkpoints and ControlNets."""

import re
import string
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .. import standins
from ..result import Prompt, is_link

TINY_SIDE = 256
"""Tiny stand-ins are for a quick run on any machine, so larger pictures are scaled down to this."""

_VAE_OUTPUT = 2
_FOLDERS = {"ckpt_name": "checkpoints", "control_net_name": "controlnet"}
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


def model_inputs(prompt: Prompt) -> Iterator[tuple[str, str, str]]:
    """The node, the input and the file name of each checkpoint and ControlNet."""
    for node_id, node in prompt.items():
        for key in _FOLDERS:
            if isinstance(name := node["inputs"].get(key), str):
                yield node_id, key, name


def missing_models(prompt: Prompt) -> list[str]:
    import folder_paths

    return [name for _, key, name in model_inputs(prompt) if not folder_paths.get_full_path(_FOLDERS[key], name)]


def substitute(prompt: Prompt, size: str, fixed: Collection[tuple[str, str]], temp: Path) -> None:
    """Edits the prompt, except for the `fixed` inputs. Files that differed get stand-ins that differ."""
    models = list(model_inputs(prompt))
    checkpoints = {node_id: name for node_id, key, name in models if key == "ckpt_name"}
    # A ControlNet has to fit the first checkpoint, whatever it is called.
    base = next(map(_family, checkpoints.values()), "sdxl").removesuffix("_inpaint")
    seen: dict[str, list[str]] = {}
    for node_id, key, name in models:
        if (node_id, key) not in fixed:
            stem = f"{size}_{_family(name)}" if key == "ckpt_name" else f"{size}_{base}_controlnet"
            files = seen.setdefault(stem, [])
            if name not in files:
                files.append(name)
            letter = string.ascii_lowercase[files.index(name) % 26]
            prompt[node_id]["inputs"][key] = f"{stem}.safetensors" if letter == "a" else f"{stem}_{letter}.safetensors"

    for node_id, node in prompt.items():
        if node["class_type"] == "LoadImage" and (node_id, "image") not in fixed:
            _replace_missing_picture(node["inputs"], temp)
        elif node["class_type"] == "VAELoader" and (node_id, "vae_name") not in fixed and checkpoints:
            _relink(prompt, node_id, [next(iter(checkpoints)), _VAE_OUTPUT])
        elif node["class_type"] == "EmptyLatentImage" and size == "tiny":
            _shrink(node["inputs"], [side for side in ("width", "height") if (node_id, side) not in fixed])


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
