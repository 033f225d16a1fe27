"""Upscale models of every architecture that spandrel loads."""

import sys

import pytest
import torch
from torch import nn

from onediff_comfy.deploy.model.segments import Segment, segmented
from onediff_comfy.host import pace
from support.adapters import draw
from support.workflows import custom_node, node
from zoo import UPSCALERS, UPSCALERS_NOT_BUILT
from zoo.compare import compare
from zoo.upscalers import load_upscaler

COMMON = ["ESRGAN", "Compact", "SPAN", "RealPLKSR", "SwinIR", "HAT", "DAT"]


@pytest.fixture(autouse=True)
def large_tiles_in_tf32(request, monkeypatch):
    if "rig" in request.fixturenames:
        request.getfixturevalue("rig")  # The rig switches TF32 off.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(pace, "is_small", lambda x: False)


def test_every_architecture_is_built_or_has_a_reason():
    import spandrel

    built = {(entry.path or name).partition(".")[0] for name, entry in UPSCALERS.items()}
    packages = {type(each.architecture).__module__.split(".")[2] for each in spandrel.MAIN_REGISTRY}
    assert packages == built | UPSCALERS_NOT_BUILT.keys()


@pytest.mark.parametrize("name", UPSCALERS)
def test_an_architecture_gives_stocks_picture(comfyui, engine_in_use, name):
    found = compare(comfyui, name)
    assert found.error < (2e-3 if torch.cuda.is_available() else 1e-5)
    assert not any("engine" in reason for reason in found.reasons)
    assert name not in COMMON or (found.share > 0.6 and found.recordings[1] == 0), found


@custom_node
def upscaler(name, change=""):
    descriptor = load_upscaler(name, "tiny")
    last = [layer for layer in descriptor.model.modules() if isinstance(layer, nn.Conv2d)][-2]
    if change == "hook":
        last.register_forward_hook(lambda layer, args, result: result.flip(1))
    if change == "weights":
        descriptor.model.block_1.c3_r.sk.weight.data.mul_(-4)
    return descriptor


@custom_node
def noise(height, width):
    return draw("noise", 2, height, width, 3).sigmoid()


def upscaled(name, change="", size=(24, 40)):
    model = node.UpscaleModelSpeedup(upscale_model=upscaler(name, change))
    return node.ImageUpscaleWithModel(upscale_model=model, image=noise(*size))


def follows(rig, *workflows):
    dtype = torch.float16 if torch.cuda.is_available() else torch.float32  # TF32 has the precision of fp16.
    return [run.reports[0] for run in rig.follows(*workflows, in_graphs=False, dtype=dtype)]


def test_dense_blocks_and_the_last_layers_are_chains(rig, compiled):
    (report,) = follows(rig, upscaled("ESRGAN"))
    assert report.in_graphs == 3 and report.work_in_graphs > 0.98
    assert compiled["convolve_chain"] == 2 and not any(map(compiled.get, ("cat", "join_channels", "interpolate")))


def test_the_status_after_free_memory_goes_by_the_new_budget(rig):
    follows(rig, upscaled("ESRGAN"))
    rig.comfyui.free_memory()
    (report,) = follows(rig, upscaled("ESRGAN", size=(32, 40)))
    assert "of the work sped up" in report.line()


def test_window_attention_is_fused(rig, compiled):
    (report,) = follows(rig, upscaled("SwinIR"))
    assert report.replays and compiled["window_attention"] and not compiled["softmax"]


def test_a_large_kernel_on_few_channels_is_folded(rig, compiled):
    (report,) = follows(rig, upscaled("RealPLKSR"))
    assert report.replays and compiled["narrow_convolve"] == 1


def test_spans_gate_is_fused(rig, compiled):
    (report,) = follows(rig, upscaled("SPAN"))
    assert report.replays and compiled["sigmoid_gate"] == 1 and not compiled["sigmoid"]


@pytest.mark.parametrize("name", ["ESRGAN", "Compact", "SPAN"])
def test_a_hook_on_a_late_layer_takes_effect(rig, name):
    plain, _ = follows(rig, upscaled(name), upscaled(name, "hook"))
    assert plain.replays


def test_span_reads_its_unmerged_weights_and_keeps_its_class(rig):
    reports = follows(rig, upscaled("SPAN"), upscaled("SPAN", "weights"))
    assert all("block_1" in report.replayed for report in reports)
    module = sys.modules["spandrel.architectures.SPAN.__arch.span"]
    assert module.Conv3XC.forward.__module__ == module.__name__


def test_a_segmented_sequential_is_indexed_like_the_original():
    layers = [nn.Conv2d(2, 2, 1), nn.ReLU(), nn.Sequential(nn.Tanh()), nn.Conv2d(2, 2, 1), nn.Sigmoid()]
    network, x = nn.ModuleDict({"body": nn.Sequential(*layers)}), draw("x", 1, 2, 3, 3)
    original = network["body"]
    with segmented(network, lambda path, module: module is layers[2] or isinstance(module, Segment)):
        body = network["body"]
        assert [type(child) for child in body.children()] == [Segment, nn.Sequential, Segment]
        assert list(body) == layers and len(body) == 5 and body[3] is getattr(body, "3") is layers[3]
        assert torch.equal(body(x), original(x))
    assert network["body"] is original
