"""Nodes with which a user can check that images and weights are unchanged."""

import math
from functools import partial
from typing import Any

import comfy.lora
import nodes as stock
import torch

from ..host.status import tracking
from .schema import CATEGORY, NODE_ID, choice, socket, text
from .similarity import ssim

_RED = (1.0, 0.0, 0.0)
"""The preview colour when the images cannot be compared. Black would mean that they are equal."""


class ShowImageDiff:
    TITLE = "Show Image Difference - OneDiff"
    DESCRIPTION = "Shows where two pictures differ, and their structural similarity (SSIM; 1 is identical)."
    CATEGORY = CATEGORY
    RETURN_TYPES = ()
    OUTPUT_NODE = True
    FUNCTION = "show"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "images1": socket("IMAGE", "A picture or a batch, from stock ComfyUI for instance."),
                "images2": socket("IMAGE", "As many pictures of the same size."),
            },
            "optional": {
                "ssim_threshold": text("0.9", "The lowest similarity that counts as the same picture."),
                "raise_if_diff": choice(["enable", "disable"], "Fail the run if a pair is below the threshold."),
                "image_id": text("ComfyUI", "The start of the preview's file name."),
            },
            "hidden": {"prompt": "PROMPT", "extra_pnginfo": "EXTRA_PNGINFO", **NODE_ID},
        }

    @classmethod
    def VALIDATE_INPUTS(cls, raise_if_diff: Any = None) -> bool:
        """Accepts any `raise_if_diff`: onediff 0.12 had two tolerance widgets, so its files have a number there."""
        return True

    def show(
        self,
        images1: torch.Tensor,
        images2: torch.Tensor,
        ssim_threshold: str = "0.9",
        raise_if_diff: str = "enable",
        image_id: str = "ComfyUI",
        node_id: str | None = None,
        **metadata: Any,
    ) -> dict[str, Any]:
        preview = partial(stock.PreviewImage().save_images, filename_prefix=image_id, **metadata)
        try:
            _check_sizes(images1, images2)
            threshold = _threshold(ssim_threshold)
        except ValueError:
            tracking.show_output(node_id, preview(torch.tensor(_RED).expand(1, 64, 64, 3))["ui"])
            raise
        score = float(torch.tensor([ssim(*pair) for pair in zip(images1, images2, strict=True)]).min())
        difference = (images1.cpu().float() - images2.cpu().float()).abs()
        line = f"SSIM {score:.4f}, largest difference {255 * difference.max():.1f} of 255."
        if raise_if_diff not in ("enable", "disable"):
            line += " These widgets come from an old onediff: set them again to fail on a difference."
        tracking.say(node_id, line)
        shown = dict(preview(difference[..., :3]))
        if raise_if_diff == "enable" and not score >= threshold:
            tracking.show_output(node_id, shown["ui"])
            raise ValueError(f"The pictures differ: {line} The threshold is {threshold:g}.")
        return shown


def _check_sizes(first: torch.Tensor, second: torch.Tensor) -> None:
    if first.shape != second.shape:
        raise ValueError(f"The pictures must match in number and size: {_size(first)} against {_size(second)}.")


def _size(images: torch.Tensor) -> str:
    count, height, width, channels = images.shape
    return f"{count} of {width}x{height} with {channels} channels"


def _threshold(typed: str) -> float:
    try:
        value = float(typed.replace(",", "."))
    except ValueError:
        value = math.nan
    if not -1 <= value <= 1:
        raise ValueError(f"ssim_threshold should be a number from -1 to 1, such as 0.9, but is {typed!r}.")
    return value


class CompareModel:
    TITLE = "Compare Model Weights - OneDiff"
    DESCRIPTION = "Says whether two models have the same weights once their LoRAs and merges are applied."
    CATEGORY = CATEGORY
    RETURN_TYPES = ()
    OUTPUT_NODE = True
    FUNCTION = "compare"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        required = {
            "torch_model": socket("MODEL", "A model, usually the stock one."),
            "oneflow_model": socket("MODEL", "Another model, usually the sped-up one, on either engine."),
            "check": choice(["enable", "disable"], "Disable it to skip the comparison, which reads every weight."),
        }
        return {"required": required, "hidden": NODE_ID}

    def compare(self, torch_model: Any, oneflow_model: Any, check: str, node_id: str | None = None) -> tuple[()]:
        tracking.say(node_id, _compare(torch_model, oneflow_model) if check == "enable" else "Not compared.")
        return ()


def _compare(first_model: Any, second_model: Any) -> str:
    first, second = (model.get_key_patches("diffusion_model.") for model in (first_model, second_model))
    if {key: value[0][0].shape for key, value in first.items()} != {
        key: value[0][0].shape for key, value in second.items()
    }:
        return "The models have different architectures."
    differences = {key: float((_weight(key, first[key]) - _weight(key, second[key])).abs().max()) for key in first}
    different = {key: difference for key, difference in differences.items() if difference != 0}
    if not different:
        return f"All {len(differences)} weights are equal."
    worst = max(different, key=different.__getitem__)
    return f"{len(different)} of {len(differences)} weights differ, by up to {differences[worst]:.3g} in {worst}."


def _weight(key: str, key_patches: list[Any]) -> torch.Tensor:
    (weight, convert), *patches = key_patches
    patched: torch.Tensor = comfy.lora.calculate_weight(
        patches, convert(weight.to("cpu", torch.float32, copy=True)), key
    )
    return patched


NODES: dict[str, type] = {node.__name__: node for node in (ShowImageDiff, CompareModel)}
