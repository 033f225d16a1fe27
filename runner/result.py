"""The result of one run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from ..deploy.report import Report

Prompt = dict[str, dict[str, Any]]
"""A workflow in API format: node id to `class_type` and `inputs`."""

Outputs = dict[str, list[list[Any]]]
"""Output values by node id and output slot. ComfyUI keeps a list in each slot, nearly always of one value."""


def is_link(value: Any) -> bool:
    return isinstance(value, list)


def is_sampler(node: dict[str, Any]) -> bool:
    return "Sampler" in node["class_type"] and "latent_image" in node["inputs"]


@dataclass(frozen=True)
class Result:
    """The outputs, reports and timings of one run. It keeps every node's outputs alive, including models."""

    prompt: Prompt
    outputs: Outputs
    images: list[Path]
    reports: list[Report]
    """One report for each accelerated model."""
    statuses: dict[str, str]
    """The last line of text that each node showed."""
    seconds: float
    node_seconds: dict[str, float]
    """The wall time of each node that ran, in execution order. Cached nodes are absent."""
    step_seconds: dict[str, list[float]]
    """The step times of each sampler node that ran. The first step includes loading the models."""
    sampled: dict[str, list[torch.Tensor]]
    """The latents sampled in this run, by node. This includes detailers, but not cached samplers."""

    def output(self, node_id: str | int, index: int = 0) -> Any:
        """Returns the value of a node's output, or a list of values if the node ran over a list."""
        if str(node_id) not in self.outputs:
            raise KeyError(f"node {node_id} did not run: it is not in the workflow, or no output node depends on it")
        values = self.outputs[str(node_id)][index]
        return values[0] if len(values) == 1 else values

    @property
    def samples(self) -> dict[str, list[torch.Tensor]]:
        """Returns each sampler node's output latents: one, unless the node ran over a list."""
        samplers = {node: slots[0] for node, slots in self.outputs.items() if slots and is_sampler(self.prompt[node])}
        return {
            node: [value["samples"] for value in values if isinstance(value, dict) and "samples" in value]
            for node, values in samplers.items()
        }

    @property
    def latents(self) -> list[torch.Tensor]:
        """Returns the latents of all sampler nodes, in the workflow's order."""
        return [latent for latents in self.samples.values() for latent in latents]
