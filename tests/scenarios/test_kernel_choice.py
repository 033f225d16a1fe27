"""Whichever kernels are chosen, the picture is stock's."""

from collections import Counter

import pytest
import torch

from onediff_comfy.engines.cuda import choice, engine
from onediff_comfy.engines.cuda.passes import two_level
from onediff_comfy.graph.effects import name_of
from support.workflows import FAST, control, lora, picture, sag


@pytest.fixture
def operations(monkeypatch):
    """Counts the calls after the last pass. On a CPU, the two-level pass also rewrites the tiny models' fp32 layers."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(two_level, "HALF", (torch.float32,))
        monkeypatch.setattr(two_level, "RUN", 16)
    counts, last_pass = Counter(), engine.finish
    monkeypatch.setattr(
        engine, "finish", lambda graph: counts.update(name_of(n.target) for n in graph.nodes) or last_pass(graph)
    )
    return counts


@pytest.mark.parametrize("setting", ["ours", "library"])
def test_either_side_follows_sag_a_controlnet_a_lora_and_a_new_size(rig, setting, operations, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, setting)
    runs = rig.follows(
        picture(FAST, sag(), controls=[control()]),
        picture(lora("a"), FAST, sag(), controls=[control()]),
        picture(FAST, size=(136, 72)),
        baseline=picture(controls=[control()]),
        thresholds=True,
    )
    assert all(run.unet.joined for run in runs)
    taken = {name.removeprefix("two_level_") for name in operations if name.startswith("two_level")}
    assert taken == ({"linear", "linears", "geglu", "convolve"} if setting == "ours" else set())
