"""Cancellation, engine failures and changes in ComfyUI's API. None may spoil a picture or the next queue."""

import itertools
import logging

import pytest
import torch

from onediff_comfy.engines.base import Executable
from onediff_comfy.engines.cuda import fused
from onediff_comfy.engines.cuda.engine import CudaEngine
from onediff_comfy.graph.edit import calls
from onediff_comfy.host.vram import budget
from onediff_comfy.runner.errors import Interrupted
from support.rig import CALLS, vae_dtype
from support.third_party import foreign, note
from support.workflows import FAST, control, custom_node, decoded, picture, sag

PLAIN = picture(FAST)


def cancel():
    import comfy.model_management

    comfy.model_management.interrupt_current_processing()


@custom_node
def cancelling(model, at_call):
    def patch(x, options):
        note("attn1 output", options, x)
        if len(CALLS) == at_call:
            cancel()
        return -x

    clone = model.clone()
    clone.set_model_attn1_output_patch(patch)
    return clone


@pytest.mark.parametrize("at_call", [2, 13], ids=["while recording", "in a replay"])
def test_a_cancel_stops_within_the_block_and_the_next_queue_is_right(rig, at_call):
    with pytest.raises(Interrupted):
        rig.ours(picture(FAST, lambda model: cancelling(model, at_call)))
    assert len(CALLS) <= at_call + 1  # That transformer has two layers.
    rig.follows(picture(FAST, lambda model: cancelling(model, 0)), baseline=PLAIN)


@pytest.mark.every_engine
def test_a_cancel_while_the_engine_builds(rig, engine_in_use, monkeypatch):
    compile_graph, built = engine_in_use.compile, []

    def compile_and_cancel(graph):
        built.append(graph)
        if len(built) == 5:
            cancel()
        return compile_graph(graph)

    monkeypatch.setattr(engine_in_use, "compile", compile_and_cancel)
    with pytest.raises(Interrupted):
        rig.ours(PLAIN)
    assert len(built) == 5
    rig.follows(PLAIN)


@pytest.mark.gpu
def test_a_cancel_in_mid_capture(rig, monkeypatch):
    begin, captures = torch.cuda.CUDAGraph.capture_begin, []

    def begin_and_cancel(graph, *args, **kwargs):
        begin(graph, *args, **kwargs)
        captures.append(None)
        if len(captures) == 1:
            cancel()

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_and_cancel)
    workflow = picture(FAST, controls=[control()])
    with pytest.raises(Interrupted):
        rig.ours(workflow)
    assert len(captures) == 1 and not torch.cuda.is_current_stream_capturing()
    rig.follows(workflow, baseline=PLAIN)


class Meddled(Executable):
    def __init__(self, executable, meddle):
        self._executable, self._meddle = executable, meddle

    def bind(self, derived):
        runner = self._executable.bind(derived)
        return lambda *arguments: self._meddle(runner(*arguments))


@pytest.fixture
def meddle(engine_in_use, monkeypatch):
    """Returns a function that installs a filter on the engine's results for transformer blocks."""
    compile_graph = engine_in_use.compile

    def install(function):
        def compile_meddled(graph):
            executable = compile_graph(graph)
            return Meddled(executable, function) if calls(graph, "layer_norm") else executable

        monkeypatch.setattr(engine_in_use, "compile", compile_meddled)

    return install


def failing_once(error, at_call):
    count = itertools.count(1)

    def fail(outputs):
        if next(count) == at_call:
            raise error
        return outputs

    return fail


@pytest.mark.parametrize("at_call", [1, 30], ids=["while building", "in a replay"])
@pytest.mark.every_engine
def test_running_out_of_memory_costs_one_call_and_one_message(rig, meddle, logged, at_call):
    meddle(failing_once(torch.cuda.OutOfMemoryError("CUDA out of memory"), at_call))
    first, second = rig.follows(
        picture(FAST, foreign("draws_noise")), picture(FAST, foreign("draws_noise", 2.0)), in_graphs=False
    )
    assert [len(blocks) for blocks in first.unet.fallbacks.values()] == [1]
    second.assert_all_in_graphs(rig.engine)
    assert not [note for note in second.unet.notes if "VRAM is short" in note]
    (message,) = logged(logging.WARNING)
    assert "ran out of memory" in message


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
    ids=["torch", "Triton", "cuBLAS"],
)
def test_running_out_of_memory_under_another_name_disables_no_block_or_kernel(rig, engine_in_use, monkeypatch, error):
    fail, kernels = failing_once(error, 9), engine_in_use.kernels()
    norm_rows = kernels.get(fused.norm_rows, fused.norm_rows)
    kernels = {**kernels, fused.norm_rows: lambda *args: fail(norm_rows(*args))}
    monkeypatch.setattr(engine_in_use, "kernels", lambda: kernels)
    first, second = rig.follows(PLAIN, picture(FAST, seed=2), in_graphs=False)
    assert list(first.unet.fallbacks) == ["the engine ran out of memory"]
    second.assert_all_in_graphs(rig.engine)
    assert "kernel failed" not in second.unet.line()


def test_an_engine_that_fails_in_a_replay_still_gives_sag_its_map(rig, meddle, logged, monkeypatch):
    monkeypatch.setattr(CudaEngine, "full_graphs", False)
    meddle(failing_once(RuntimeError("launch failed"), 17))  # The middle block, in the second step.
    (run,) = rig.follows(picture(FAST, sag()), baseline=PLAIN, in_graphs=False, thresholds=True)
    assert run.unet.fallbacks == {"the engine failed with RuntimeError: launch failed": {"middle_block.1"}}
    assert len(logged(logging.WARNING)) == 1


@pytest.mark.parametrize("factor", [1.2, float("nan")])
@pytest.mark.every_engine
def test_a_wrong_first_result_is_never_used(rig, meddle, logged, factor):
    meddle(lambda outputs: [factor * output for output in outputs])
    for run in rig.follows(PLAIN, picture(FAST, seed=2), in_graphs=False):
        assert run.unet.blocks - run.unet.in_graphs == 7
    (message,) = logged(logging.WARNING)
    assert "first result did not match" in message


def test_a_failed_build_is_not_tried_again_until_the_next_run(rig, engine_in_use, monkeypatch, logged):
    attempts = []

    def fail(graph):
        attempts.append(graph)
        raise RuntimeError("the compiler crashed\nwith a long trace")

    monkeypatch.setattr(engine_in_use, "compile", fail)
    rig.follows(picture(FAST, steps=1), in_graphs=False)
    tried = len(attempts)
    (run,) = rig.follows(picture(FAST, seed=2), in_graphs=False)
    assert len(attempts) == 2 * tried > 0 and run.unet.in_graphs == 0
    (message,) = logged(logging.WARNING)
    assert message.endswith("RuntimeError: the compiler crashed")


def test_a_failed_kernel_costs_that_operation_alone(rig, engine_in_use, monkeypatch, logged):
    from onediff_comfy.engines.cuda.fused import norm_groups

    def broken(*args):
        raise RuntimeError("ptxas failed")

    kernels = {**engine_in_use.kernels(), norm_groups: broken}
    monkeypatch.setattr(engine_in_use, "kernels", lambda: kernels)
    rig.follows(PLAIN, picture(FAST, seed=2))
    assert sum("norm_groups runs on torch because its kernel failed: ptxas failed" in line for line in logged()) == 1


WHOLE = decoded(picture(FAST, controls=[control()]))


@pytest.mark.parametrize(
    "hook, models",
    [
        ("comfy.model_patcher.ModelPatcher.remove_wrappers_with_key", {"UNet"}),
        ("comfy.controlnet.T2IAdapter", {"ControlNet"}),
        ("comfy_execution.utils.get_executing_context", {"UNet", "ControlNet", "VAE"}),
    ],
)
def test_a_comfyui_without_a_hook_gives_stock_and_says_so(rig, monkeypatch, hook, models):
    rig.stock(WHOLE)
    monkeypatch.delattr(hook)
    (run,) = rig.follows(WHOLE, in_graphs=False, dtype=vae_dtype())
    stock = [report for report in run.reports if report.engine == "stock"]
    assert {report.model for report in stock} == models
    assert all("this ComfyUI lacks" in report.line() for report in stock)


@pytest.mark.parametrize("function", ["declare", "allow"], ids=["at the node", "in a call"])
def test_an_internal_error_gives_stock_and_is_not_blamed_on_comfyui(rig, monkeypatch, function):
    monkeypatch.setattr(budget, function, lambda: None)
    (run,) = rig.follows(PLAIN, in_graphs=False)
    assert "onediff-comfy failed with TypeError" in run.unet.line() and "ComfyUI lacks" not in run.unet.line()


def test_a_unet_that_no_longer_calls_its_wrappers(rig, monkeypatch):
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    rig.stock(PLAIN)
    monkeypatch.setattr(UNetModel, "forward", UNetModel._forward)
    (run,) = rig.follows(PLAIN, in_graphs=False)
    assert run.unet.replays == 0 and "never called" in run.statuses[0]
