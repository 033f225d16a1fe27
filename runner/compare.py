"""Runs a workflow with and without the pack's nodes, and measures the difference."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from ..host.page import prompts
from .errors import RunnerError
from .headless import Headless
from .result import Prompt

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class WarmRun:
    samples: dict[str, list[torch.Tensor]]
    seconds: float
    """The wall time of the samplers and of all nodes downstream of them."""
    step_seconds: float
    """The median time of a sampler step."""


@dataclass(frozen=True)
class Comparison:
    ours: WarmRun
    stock: WarmRun

    @property
    def error(self) -> float:
        """Returns the largest relative error of any sampler's latent.

        A sampler that feeds only the pack's nodes has no stock run, and is skipped.
        """
        pairs = (
            pair
            for node, latents in self.stock.samples.items()
            for pair in zip_longest(self.ours.samples.get(node, ()), latents)
        )
        # A detailer may detect other regions if the images differ, so counts and shapes may differ too.
        return max(
            relative_error(a, b) if a is not None and b is not None and a.shape == b.shape else math.inf
            for a, b in pairs
        )

    @property
    def step_ratio(self) -> float:
        return self.stock.step_seconds / self.ours.step_seconds


def compare(comfyui: Headless, prompt: Prompt) -> Comparison:
    stock = without_nodes(prompt, comfyui.our_nodes, comfyui.object_info())
    return Comparison(_warm_run(comfyui, prompt), _warm_run(comfyui, stock))


def relative_error(value: torch.Tensor, reference: torch.Tensor) -> float:
    """Returns the relative L2 error. It is infinite, never NaN, if either tensor is not finite."""
    error = (value.double() - reference.double()).norm() / reference.double().norm().clamp(min=1e-30)
    return float(error.nan_to_num(nan=float("inf"), posinf=float("inf")))


def without_nodes(prompt: Prompt, class_types: Collection[str], object_info: Mapping[str, Any]) -> Prompt:
    return prompts.without_nodes(prompt, {name: object_info[name]["output"] for name in class_types})


def _warm_run(comfyui: Headless, prompt: Prompt) -> WarmRun:
    comfyui.run(prompt)
    result = comfyui.run(prompt, resample=True)
    steps = [seconds for sampler in result.step_seconds.values() for seconds in sampler]
    if not steps:
        raise RunnerError("there is nothing to compare: no node in the workflow took a sampler step")
    return WarmRun(result.sampled, result.seconds, statistics.median(steps))
