"""Runs one prompt, and keeps its timings and results for the benchmark's table."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..compare import relative_error
from ..headless import Headless
from ..result import Prompt

if TYPE_CHECKING:
    import numpy


class Discard:
    """An output node that saves nothing, so that writing a PNG is not timed."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "discard", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": ("*",)}}

    @classmethod
    def VALIDATE_INPUTS(cls, input_types: Any) -> bool:
        return True

    def discard(self, value: Any) -> tuple[()]:
        return ()


@dataclass(frozen=True)
class Timing:
    """The timings and results of one prompt. It holds no model, so it can be sent to another process."""

    seconds: float
    step_ms: float
    """The median step time of the first sampler."""
    node_seconds: dict[str, float]
    recordings: int
    lines: list[str]
    latents: list[numpy.ndarray]
    picture: numpy.ndarray | None
    """The decoded image in 8 bits, as it would be saved, or None if the prompt decodes none."""
    replayed: frozenset[str] = frozenset()
    """The kinds of model in which at least one block replayed."""

    def distance(self, stock: Timing) -> float:
        import torch

        pairs = zip(self.latents, stock.latents, strict=True)
        return max(relative_error(*map(torch.from_numpy, pair)) for pair in pairs)

    def picture_distance(self, stock: Timing) -> float:
        import torch

        return relative_error(torch.from_numpy(self.picture), torch.from_numpy(stock.picture))


def time_queue(comfyui: Headless, prompt: Prompt) -> Timing:
    comfyui.add_nodes({"Discard": Discard})
    result = comfyui.run(prompt)
    return Timing(
        result.seconds,
        1000 * statistics.median(result.step_seconds["base"][1:]),
        result.node_seconds,
        sum(report.recordings for report in result.reports),
        list(dict.fromkeys(report.line() for report in result.reports)),
        [latent.float().cpu().numpy() for latent in result.latents],
        result.output("decode picture").float().mul(255).byte().cpu().numpy() if "decode picture" in prompt else None,
        frozenset(report.model for report in result.reports if report.replays),
    )
