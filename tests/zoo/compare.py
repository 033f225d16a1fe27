"""Runs an entry of the zoo at its two sizes, with and without our node."""

import uuid
from dataclasses import dataclass
from unittest import mock

import torch

from onediff_comfy.deploy.report import OUTSIDE
from onediff_comfy.graph.tree import tensors_in
from onediff_comfy.host import pace
from onediff_comfy.runner.bench.timing import Discard
from support.rig import distance, tolerance
from support.shares import of_its_blocks

from . import prompts
from .upscalers import UPSCALERS
from .vaes import VAES

_NODES = {"model": "ModelSpeedup", "vae": "VaeSpeedup", "upscale_model": "UpscaleModelSpeedup"}
_schemas = {}


@dataclass
class Comparison:
    error: float
    share: float
    recordings: list
    reasons: list
    is_right: bool


def _reasons(report):
    return [*report.fallbacks, *[OUTSIDE] * (OUTSIDE in report.line())]


def compare(comfyui, name, form="", coding=prompts.decoding):
    from .nodes import NODES

    if not _schemas:
        comfyui.add_nodes(NODES | {"Discard": Discard})
        _schemas.update(comfyui.object_info())
    socket = "vae" if name in VAES else "upscale_model" if name in UPSCALERS else "model"
    errors, reports = [], []
    for shape in (0, 1):
        if name in UPSCALERS:
            prompt = prompts.upscaling(name, "tiny", *[(48, 64), (72, 56)][shape])
        else:
            prompt = coding(name, "tiny", shape) if name in VAES else prompts.sampling(name, "tiny", shape, form=form)
        wanted, _ = _run(comfyui, prompt)
        prompt["ours"] = {"class_type": _NODES[socket], "inputs": {socket: ["loader", 0], "engine": "cuda"}}
        prompt["base"]["inputs"][socket] = ["ours", 0]
        found, report = _run(comfyui, prompt)
        errors += map(distance, found, wanted)
        report = report if socket != "model" else list(map(of_its_blocks, report))
        reports.append(report or reports[-1])  # A node that passed stock through is cached, and says nothing more.
    return Comparison(
        max(errors),
        min(each[0].work_in_graphs or 0 for each in reports),
        [sum(report.recordings for report in each) for each in reports],
        sorted({reason for each in reports for report in each for reason in _reasons(report)}),
        all(
            error <= tolerance(torch.bfloat16 if form or torch.cuda.is_available() else torch.float32)
            for error in errors
        ),
    )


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
