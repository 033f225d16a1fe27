"""Detects bad results in a run that ComfyUI counts as a success: NaN outputs, and LoRAs with no effect."""

import logging
from collections.abc import Iterator
from typing import Any

from ..errors import NodeError
from ..result import Result

log = logging.getLogger("onediff_comfy.runner")

_PATCHED = ("model", "clip")


def check(result: Result) -> None:
    """Raises `NodeError` at the first node with an all-NaN image or latent, which would be saved as black."""
    warned = False
    for node_id in filter(result.outputs.__contains__, result.node_seconds):
        node = result.prompt[node_id]
        for kind, batch in _batches(result.outputs[node_id]):
            nan = batch.isnan().flatten(1)
            if nan.all(1).any():
                cause = f"its {kind} is all NaN. The usual causes are a damaged model and an overflow in fp16"
                raise NodeError(node_id, node["class_type"], cause)
            if not warned and (warned := bool(nan.any())):
                log.warning("Part of the %s of node %s (%s) is NaN", kind, node_id, node["class_type"])
        if _is_ineffective_lora(result, node_id):
            log.warning(
                "The file %s of node %s has no effect: it is not a LoRA for this model",
                node["inputs"]["lora_name"],
                node_id,
            )


def _batches(slots: list[list[Any]]) -> Iterator[tuple[str, Any]]:
    import torch

    for value in (value for slot in slots for value in slot):
        kind, tensor = ("latent", value.get("samples")) if isinstance(value, dict) else ("picture", value)
        if isinstance(tensor, torch.Tensor) and tensor.ndim >= 4 and tensor.numel():
            yield kind, tensor


def _is_ineffective_lora(result: Result, node_id: str) -> bool:
    node = result.prompt[node_id]
    inputs = node["inputs"]
    if node["class_type"] not in ("LoraLoader", "LoraLoaderModelOnly") or not inputs["strength_model"]:
        return False
    before = [result.outputs[link[0]][link[1]][0] for key, link in inputs.items() if key in _PATCHED]
    return _count_patches(before) == _count_patches([slot[0] for slot in result.outputs[node_id]])


def _count_patches(models: list[Any]) -> int:
    patchers = (getattr(model, "patcher", model) for model in models)
    return sum(len(patches) for patcher in patchers for patches in getattr(patcher, "patches", {}).values())
