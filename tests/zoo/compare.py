"""Runs a zoo entry at its two sizes, with and without our node, and judges both results against a reference.

The reference is stock in fp32, on unquantised weights.
"""

import uuid
from dataclasses import dataclass
from unittest import mock

import torch

from onediff_comfy.deploy.report import OUTSIDE
from onediff_comfy.graph.tree import tensors_in
from onediff_comfy.host import pace
from onediff_comfy.runner.bench.timing import Discard
from support.rig import distance, error_floor, error_limit, loading_in_fp32, uses_half_precision
from support.shares import of_its_blocks

from . import prompts
from .upscalers import UPSCALERS
from .vaes import VAES

_NODES = {"model": "ModelSpeedup", "vae": "VaeSpeedup", "upscale_model": "UpscaleModelSpeedup"}
_DAMPING = 0.25
_schemas = {}


@dataclass
class Comparison:
    error: float
    """The largest relative distance between our result and stock's."""
    share: float
    """The smallest share of the model's FLOPs that ran in graphs."""
    recordings: list
    """The number of blocks recorded at each size."""
    reasons: list
    against_fp32: list
    """For each output tensor, our distance from the fp32 reference and the limit on that distance."""
    effect: float | None
    """How far damping the replayed blocks' weights moves the reference. None for an upscaler, or without replays."""

    @property
    def is_right(self):
        return all(error <= limit for error, limit in self.against_fp32)

    @property
    def blocks_matter(self):
        """Whether the replayed blocks affect the result so much that a wrong replay could not pass as rounding."""
        widest = max(limit for _, limit in self.against_fp32)
        return self.effect is not None and self.effect > max(4 * self.error, 2 * widest, 1e-3)


def _reasons(report):
    return [*report.fallbacks, *[OUTSIDE] * (OUTSIDE in report.line())]


def compare(comfyui, name, form="", coding=prompts.decoding):
    from .nodes import NODES

    if not _schemas:
        comfyui.add_nodes(NODES | {"Discard": Discard})
        _schemas.update(comfyui.object_info())
    socket = "vae" if name in VAES else "upscale_model" if name in UPSCALERS else "model"

    def prompt_for(shape, form=""):
        if name in UPSCALERS:
            return prompts.upscaling(name, "tiny", *[(48, 64), (72, 56)][shape])
        return coding(name, "tiny", shape) if name in VAES else prompts.sampling(name, "tiny", shape, form=form)

    # The references run first, because they make ComfyUI load the model again. Upscalers always run in fp32.
    is_rounded = form or (uses_half_precision() and name not in UPSCALERS)
    references = [_run_in_fp32(comfyui, prompt_for(shape)) if is_rounded else None for shape in (0, 1)]
    network, stocks = uuid.uuid4().hex, [_run(comfyui, prompt_for(shape, form))[0] for shape in (0, 1)]
    errors, against_fp32, reports = [], [], []
    for shape, wanted in enumerate(stocks):
        prompt, references[shape] = prompt_for(shape, form), references[shape] or wanted
        # A new network, because a block that stores its sizes would look stateless after stock's run.
        prompt["loader"]["inputs"]["again"] = network
        prompt["ours"] = {"class_type": _NODES[socket], "inputs": {socket: ["loader", 0], "engine": "cuda"}}
        prompt["base"]["inputs"][socket] = ["ours", 0]
        found, report = _run(comfyui, prompt)
        for ours, stock, reference in zip(found, wanted, references[shape], strict=True):
            errors.append(distance(ours, stock))
            against_fp32.append((distance(ours, reference), error_limit(stock, reference, error_floor())))
        report = report if socket != "model" else list(map(of_its_blocks, report))
        reports.append(report or reports[-1])  # A node that passed stock through is cached, and reports nothing more.
    effect = None
    if name not in UPSCALERS and (blocks := reports[0][0].replayed):
        with _damped(blocks):
            effect = max(map(distance, _run_in_fp32(comfyui, prompt_for(0)), references[0]))
    return Comparison(
        max(errors),
        min(each[0].work_in_graphs or 0 for each in reports),
        [sum(report.recordings for report in each) for each in reports],
        sorted({reason for each in reports for report in each for reason in _reasons(report)}),
        against_fp32,
        effect,
    )


def _damped(blocks):
    """Returns a context in which the zoo's loaders damp the matrices and kernels of the modules at these paths."""
    from . import building

    generate, prefixes = building.seeded_state_dict, tuple(f"{path}." for path in blocks)

    def generate_damped(*args):
        return {
            key: _DAMPING * weight
            if key.startswith(prefixes) and weight.ndim > 1 and weight.is_floating_point()
            else weight
            for key, weight in generate(*args).items()
        }

    return mock.patch.object(building, "seeded_state_dict", generate_damped)


def _run_in_fp32(comfyui, prompt):
    with loading_in_fp32(prompt) as prompt:
        return _run(comfyui, prompt)[0]


def _run(comfyui, prompt):
    for key in prompt.keys() & {"base", "picture"}:  # RCAN overwrites its input.
        prompt[key]["inputs"]["again"] = uuid.uuid4().hex
    torch.manual_seed(0)  # Some decoders draw noise.
    with (
        mock.patch.object(comfyui, "object_info", lambda: _schemas),
        mock.patch.object(pace, "is_small", return_value=False),
    ):
        result = comfyui.run(prompt)
    return result.sampled.get("base") or tensors_in(result.output("base")), result.reports
