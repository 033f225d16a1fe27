"""The attention library that the user chose stays inside the graph, and no slower kernel takes its place."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from onediff_comfy.engines.cuda import foreign
from onediff_comfy.engines.cuda.choice import VARIABLE
from onediff_comfy.register_comfy import pure_ops, register_pure, sources
from support.third_party import during_runs
from support.workflows import FAST, custom_node, picture

PLAIN = picture(FAST)


def library(sharpness):
    """Returns a fake `sageattn` that differs from exact attention by more than rounding."""

    def attend(q, k, v, tensor_layout, **_):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q * sharpness, k, v).transpose(1, 2)

    return attend


@pytest.fixture
def sage(rig, monkeypatch):
    from comfy.ldm.modules import attention

    rig.stock(PLAIN)
    monkeypatch.setattr(foreign, "_capturable", foreign.LRU(16, lambda: None))
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_sage)
    return lambda function: monkeypatch.setattr(attention, "sageattn", function, raising=False)


def assert_as_stock(rig, workflow):
    stock, ours = rig.stock(workflow, fresh=True), rig.ours(workflow)
    assert 10 * (ours.value - stock.value).norm() < (rig.stock(PLAIN).value - stock.value).norm()
    ours.assert_all_in_graphs(rig.engine)
    return ours.unet


@pytest.mark.every_engine
def test_sage_by_flag_is_no_graph_break_on_the_cuda_engine(rig, sage):
    for sharpness in (4.0, -4.0):
        sage(library(sharpness))
        report = assert_as_stock(rig, PLAIN)
        if rig.engine == "cuda":
            assert report.converted == {"attention_sage"} and not report.opaque and report.joined == 2
        else:
            assert report.opaque == {"attention_sage"}


@custom_node
def choosing_its_attention(model):
    choice = torch.nn.Module()
    choice.function = library(4.0)
    return during_runs(model, lambda unet: mock.patch.dict(unet.middle_block[1]._modules, comfy_attention=choice))


def test_a_block_whose_checkpoint_chooses_its_attention_is_left_to_comfyui(rig):
    (run,) = rig.follows(picture(FAST, choosing_its_attention), in_graphs=False)
    assert run.unet.fallbacks == {"the checkpoint chooses its own attention": {"middle_block.1"}}


def picking(sharpness):
    def override(function, q, *args, **kwargs):
        return function(q * sharpness, *args, **kwargs)

    return override


@custom_node
def overridden(model, sharpness):
    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = picking(sharpness)
    return clone


def test_an_override_that_is_declared_pure_is_no_graph_break(rig, monkeypatch):
    monkeypatch.setattr(sources, "_pure_codes", set())
    monkeypatch.setattr(pure_ops, "_PURE", set(pure_ops._PURE))
    register_pure(picking(1))
    workflows = [picture(FAST, lambda model, amount=amount: overridden(model, amount)) for amount in (0.0, -1.0)]
    for run in rig.follows(PLAIN, *workflows, PLAIN):
        assert not run.unet.opaque and run.unet.joined >= 2


@pytest.mark.gpu
@pytest.mark.parametrize("habit", ["waits", "uses the default stream"])
def test_a_library_that_cannot_be_captured_runs_between_the_graphs(rig, sage, habit):
    def attend(q, *args, **kwargs):
        if habit == "waits":
            return library(4.0 + 0 * float(q.sum()))(q, *args, **kwargs)
        with torch.cuda.stream(torch.cuda.default_stream()):
            return library(4.0)(q, *args, **kwargs)

    sage(attend)
    assert assert_as_stock(rig, PLAIN).opaque == {"attention_sage"}


@pytest.mark.gpu
def test_a_library_that_launches_triton_kernels_is_captured(rig, sage):
    pytest.importorskip("triton")
    from support.triton_scale import scaled

    sage(lambda q, *args, **kwargs: library(1.0)(scaled(q.contiguous(), 4.0), *args, **kwargs))
    report = assert_as_stock(rig, PLAIN)
    assert not report.opaque and report.joined == 2


@pytest.mark.gpu
def test_without_flash_attention_we_use_cudnn_as_stock_does(rig, monkeypatch):
    """Windows builds have no flash attention, and on an RTX card torch's own order has cuDNN last."""
    from torch.profiler import ProfilerActivity, profile

    monkeypatch.setenv(VARIABLE, "library")
    order, enable = torch._C._get_sdp_priority_order(), torch._C._set_sdp_use_flash
    rtx = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]
    monkeypatch.setattr(torch._C, "_set_sdp_use_flash", lambda wanted: enable(False))
    register_pure(torch._C._set_sdp_use_flash)
    try:
        enable(False)
        torch._C._set_sdp_priority_order([*map(int, rtx), *order[len(rtx) :]])
        workflow = picture(FAST, size=(512, 512))
        rig.follows(workflow)
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            rig.ours(workflow)
    finally:
        enable(True)
        torch._C._set_sdp_priority_order(order)
    names = " ".join(event.key for event in trace.key_averages())
    assert "cudnn" in names and "sdpa" in names and "fmha_cutlass" not in names and "pytorch_flash" not in names
