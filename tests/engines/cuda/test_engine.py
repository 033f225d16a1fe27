import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from onediff_comfy.engines.cuda import driver, fused
from onediff_comfy.engines.cuda.capture import Capture
from onediff_comfy.engines.cuda.passes import fp8, fuse
from onediff_comfy.graph.trace import trace
from support.absent import without
from support.blocks import CLOSE, Residual, Transformer, deployed, distance, ready

BLOCKS = pytest.mark.parametrize("kind", [Residual, Transformer])


def assert_right(block, inputs):
    replays = block.report.replays
    assert distance(block(*inputs), block.module(*inputs)) < CLOSE
    assert block.report.replays == replays + 1, block.report.line()


def captures():
    return sum(type(thing) is Capture for thing in gc.get_objects())


@BLOCKS
@pytest.mark.parametrize("version", [None, 1], ids=["no copies", "copies"])
def test_replays_follow_their_inputs_and_keep_earlier_results(engine, kind, version):
    block = deployed(ready(kind()), engine, version)
    calls = [block.module.inputs() for _ in range(4)]
    results = [block(*inputs) for inputs in calls]
    for inputs, result in zip(calls, results, strict=True):
        assert distance(result, block.module(*inputs)) < CLOSE
    assert torch.equal(block(*calls[0]), results[0])
    assert (block.report.recordings, block.report.replays, block.report.notes) == (1, 5, set())


@pytest.mark.gpu
@BLOCKS
@pytest.mark.parametrize("version", [None, 1], ids=["no copies", "copies"])
def test_calls_at_one_size_share_one_capture(engine, kind, version):
    block = deployed(ready(kind()), engine, version)
    for _ in range(5):
        assert_right(block, block.module.inputs())
    assert captures() == 1


@BLOCKS
def test_weight_copies_follow_a_new_version(engine, kind):
    block = deployed(ready(kind()), engine, version=1)
    inputs = block.module.inputs()
    before = [block(*inputs) for _ in range(3)][-1]
    assert engine.held_memory() > 0
    for weight in block.module.parameters():
        weight.mul_(-1.5)
    block.context.version = 2
    assert_right(block, inputs)
    assert distance(before, block.module(*inputs)) > 0.1


@BLOCKS
def test_weight_copies_follow_an_in_place_write(engine, kind):
    block = deployed(ready(kind()), engine, version=1)
    inputs = block.module.inputs()
    for _ in range(2):
        before = [block(*inputs) for _ in range(3)][-1]
        for weight in block.module.parameters():
            weight.mul_(-1.25)
        assert_right(block, inputs)
        assert distance(before, block.module(*inputs)) > 0.1 and engine.held_memory() > 0


def test_an_engines_failure_is_forgotten_with_its_run(engine, monkeypatch):
    block = deployed(ready(Residual()), engine, version=1)
    inputs = block.module.inputs()
    with monkeypatch.context() as circumstances:
        circumstances.setattr(engine, "compile", lambda graph: 1 / 0)
        block(*inputs)
    block(*inputs)
    assert not block.report.replays
    block.context.version = 2
    assert_right(block, inputs)


def test_weight_copies_are_freed_before_cuda_graphs(engine):
    block = deployed(ready(Residual()), engine, version=1)
    inputs = block.module.inputs()
    engine.limit_memory(200 << 20, copies=0)
    for _ in range(3):
        assert_right(block, inputs)
    assert engine.was_denied_memory
    assert block.report.notes == {"weights are re-laid on each call because VRAM is short"}
    engine.limit_memory(1)
    assert_right(block, inputs)
    assert engine.held_memory() < 100
    engine.release_memory()
    engine.limit_memory(4 << 30)
    assert_right(block, inputs)
    assert engine.held_memory() > 10_000 and not engine.was_denied_memory


@pytest.mark.gpu
def test_a_capture_outlives_the_copies_and_is_freed_with_the_last_of_the_budget(engine):
    block = deployed(ready(Residual()), engine, version=1)
    inputs = block.module.inputs()
    engine.limit_memory(200 << 20, copies=0)
    for _ in range(3):
        assert_right(block, inputs)
    assert captures() == 1
    engine.limit_memory(1)
    assert_right(block, inputs)
    assert captures() == 0


def test_the_pack_records_and_finds_its_kernels_with_triton_absent(tmp_path):
    code = """
import pytest, runpy, sys, torch
runpy.run_path("../__main__.py")["import_clone"]()
from onediff_comfy.engines.cuda.kernels import KERNELS
from support import blocks, engines, launches

patch, torch.backends.cudnn.allow_tf32 = pytest.MonkeyPatch(), False
launches.imitate(patch, 86)
launched, engine = launches.without_a_driver(patch), engines.CudaEngineOnCpu()
engine.kernels = lambda: KERNELS
patch.setattr("onediff_comfy.deploy.cycle.block.check", lambda *args, **kwargs: None)  # No kernel has really run.
block = blocks.deployed(blocks.ready(blocks.Residual()), engine)
block(*block.module.inputs())
print(sys.modules["triton"], block.report.recordings, block.report.notes, *sorted(name.split()[0] for name in launched))
"""
    environment, tests = os.environ | {"PYTHONPATH": without(tmp_path, "triton")}, Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=tests, env=environment, capture_output=True, text=True)
    assert done.stdout == "None 1 set() add_bias group_affine group_apply group_moments\n", done.stderr


def test_a_failed_kernel_falls_back_for_that_operation_alone(engine, monkeypatch):
    def rejected(*args):
        raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED\nand much more")

    kernels = {**engine.kernels(), fused.convolve: rejected}
    monkeypatch.setattr(engine, "kernels", lambda: kernels)
    block = deployed(ready(Residual()), engine)
    for _ in range(4):
        assert_right(block, block.module.inputs())
    assert block.report.notes == {"convolve runs on torch because its kernel failed: CUDNN_STATUS_NOT_SUPPORTED"}


@pytest.mark.gpu
def test_graphs_survive_each_others_deletion_and_an_emptied_cache(engine):
    blocks = [deployed(ready(Transformer(256)), engine, version=1) for _ in range(3)]
    for size in (3, 3, 3, 9, 9, 9):
        for index in range(3):
            assert_right(blocks[index], blocks[index].module.inputs(size))
    del blocks[:2]
    gc.collect()
    torch.cuda.empty_cache()
    bystander = torch.ones(64 << 20, device="cuda")
    assert_right(blocks[0], blocks[0].module.inputs(3))
    assert bystander.min() == bystander.max() == 1


@pytest.mark.gpu
def test_a_new_size_loads_no_kernel(engine, monkeypatch):
    blocks = [deployed(ready(kind()), engine, version=1) for kind in (Residual, Transformer)]
    for block in blocks:
        assert_right(block, block.module.inputs(20))
    monkeypatch.setattr(driver, "Function", None)
    for block in blocks:
        assert_right(block, block.module.inputs(33))
        assert not block.report.notes


@pytest.mark.parametrize(("percentage", "density", "gemms"), [(100, 0, 4), (50, 0, 2), (100, 70, 3), (0, 0, 0)])
def test_fp8_is_close_follows_its_weights_and_takes_the_chosen_layers(engine, percentage, density, gemms):
    module, selection = ready(Transformer()), fp8.Selection(percentage, density)
    inputs = module.inputs()
    graph = trace(module, *inputs)[0]
    fuse(graph, lambda shape: False)
    assert fp8.quantize(graph, selection) == gemms
    graph.lint()

    block = deployed(module, engine.quantized(percentage, density), version=1)
    for _ in range(2):
        error = distance(block(*inputs) - inputs[0], module(*inputs) - inputs[0])
        assert 0.01 < error < 0.15 if gemms else error < 0.01
        for weight in module.parameters():
            weight.mul_(-1.25)
    assert block.report.replays == 2
    assert block.report.notes == ({"fp8 matrix multiplications (lossy)"} if gemms else set())


@pytest.mark.gpu
def test_toggling_tf32_affects_a_captured_block(engine, set_matmul):
    module = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4))).cuda().requires_grad_(False)
    block, x, results = deployed(module, engine, 1), torch.randn(256, 512, device="cuda"), {}
    for allowed in (False, True, False):
        set_matmul("allow_tf32", allowed)
        results[allowed] = [block(x) for _ in range(3)][-1]
        assert distance(results[allowed], module(x)) < 1e-6
    assert distance(results[True], results[False]) > 1e-5 and captures() == 2


@pytest.mark.gpu
def test_fp16_accumulation_leaves_every_gemm_to_cublas(engine, set_matmul):
    from torch.profiler import ProfilerActivity, profile

    block, launched = deployed(ready(Transformer()), engine, 1), {}
    for allowed in (False, True):
        set_matmul("allow_fp16_accumulation", allowed)
        inputs = block.module.inputs()
        block(*inputs), block(*inputs)
        with profile(activities=[ProfilerActivity.CUDA]) as launches:
            assert distance(block(*inputs), block.module(*inputs)) < 4 * CLOSE
        launched[allowed] = {event.key for event in launches.key_averages()} & {"grouped_linear", "linear_geglu"}
    assert launched[False] and not launched[True]


@pytest.mark.parametrize(("tokens", "pays"), [(256, True), (4096, False)])
def test_a_capture_pays_only_while_the_cpu_could_fall_behind(engine, tokens, pays):
    layers = torch.nn.Sequential(*(torch.nn.Linear(*pair, device="meta") for pair in [(256, 2**18), (2**18, 256)] * 2))
    graph = trace(layers, torch.empty(tokens, 256, device="meta"))[0]
    assert engine.compile(graph).saves_launches == pays
