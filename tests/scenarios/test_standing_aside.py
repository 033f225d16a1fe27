"""Code that is not part of a block, or gains nothing from us, runs as in stock and does not slow later queues."""

import contextlib
import gc
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from onediff_comfy.deploy.cycle.redirect import REDIRECT
from onediff_comfy.host.patches.slots import trust
from onediff_comfy.host.vram import allocations, budget
from support.adapters import draw
from support.meddling_anywhere import INTERRUPTIONS, interruptions
from support.rig import CALLS, distance, tolerance, unet_dtype
from support.third_party import resident
from support.transformers import IN_FP32, drawn_by
from support.workflows import FAST, checkpoint, custom_node, lora, model_of, node, picture, text


@pytest.mark.every_engine
def test_a_signal_handler_stops_no_block(rig):
    workflow = picture(FAST, size=(64, 64), steps=2)
    rig.stock(workflow)
    INTERRUPTIONS.clear()
    with interruptions():
        rig.follows(workflow)
    assert len(INTERRUPTIONS) > 20


class Garbage:
    def __init__(self):
        self.cycle = self
        weakref.finalize(self, note, "callback")

    def __del__(self):
        note("__del__")


def note(name):
    INTERRUPTIONS.append((name, int(torch.ones(1))))


def test_a_finalizer_inside_a_block_stops_nothing_and_runs_to_its_end(rig, monkeypatch):
    from onediff_comfy.deploy.cycle.attempt import Attempt

    def collect_and_run(*args, run=Attempt.run):
        gc.collect(0)
        return run(*args)

    def leave_garbage(*args, init=Attempt.__init__):
        init(*args)
        Garbage()

    file = collect_and_run.__code__.co_filename
    collect_and_run.__code__ = collect_and_run.__code__.replace(co_filename=Attempt.run.__code__.co_filename)
    monkeypatch.setattr(Attempt, "run", collect_and_run)
    monkeypatch.setattr(Attempt, "__init__", leave_garbage)
    INTERRUPTIONS.clear()
    rig.follows(picture(FAST, size=(64, 64), steps=1))
    assert trust().untrusted(file) and {("callback", 1), ("__del__", 1)} == set(INTERRUPTIONS)


def counting(owner, name):
    function = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: CALLS.append(name) or function(*args, **kwargs))


@pytest.mark.parametrize("streams", [False, True], ids=["resident", "streamed"])
@pytest.mark.parametrize("replaced", ["linear", "uncast_bias_weight", "calculate_weight", "vbar_signature_compare"])
def test_a_stop_leaves_no_page_pinned_and_no_lora_unmerged(rig, dynamic, monkeypatch, replaced, streams):
    import comfy.lora
    import comfy.ops

    pages, pins = sys.modules["comfy_aimdo"].model_vbar, []
    fault, unpin = pages.vbar_fault, pages.vbar_unpin

    def counted_fault(span):
        pins.append(int((signature := fault(span)) is not None))
        return signature

    def counted_unpin(span):
        pins.append(-1)
        return unpin(span)

    for name, function in (("vbar_fault", counted_fault), ("vbar_unpin", counted_unpin)):
        function.__code__ = function.__code__.replace(co_filename=comfy.ops.__file__)  # Makes them trusted.
        monkeypatch.setattr(pages, name, function)
    if streams:
        monkeypatch.setattr(budget, "allow", lambda *args: budget.NOTHING._replace(graphs=True))
    owners = {"linear": F, "uncast_bias_weight": comfy.ops, "calculate_weight": comfy.lora}
    workflow = picture(FAST, lora("a"), size=(64, 64), steps=2)
    stock, plain = rig.stock(workflow), rig.stock(picture(size=(64, 64), steps=2))
    pins.clear()
    with counting(owners.get(replaced, pages), replaced):
        run = rig.ours(workflow)
    assert replaced in run.calls and pins and sum(pins) == 0
    assert run.unet.replays or "runs inside the block" in run.unet.line()
    assert distance(run.value, stock.value) <= min(tolerance(unet_dtype()), distance(plain.value, stock.value) / 4)


def test_a_replaced_lora_merge_runs_once_for_each_call_of_an_offloaded_layer(rig, monkeypatch):
    import comfy.lora
    import comfy.model_management as manager

    if not torch.cuda.is_available():  # ComfyUI offloads nothing from a CPU by itself.
        load = manager.LoadedModel.model_load
        monkeypatch.setattr(manager.LoadedModel, "model_load", lambda entry, *_, **__: load(entry, 1))
    else:
        monkeypatch.setattr(manager, "vram_state", manager.VRAMState.NO_VRAM)
    workflow = picture(resident, FAST, lora("a"), size=(64, 64), steps=2)
    runs = []
    for queue in (lambda: rig.stock(workflow, fresh=True), lambda: rig.ours(workflow)):
        rig.comfyui.free_memory()
        with counting(comfy.lora, "calculate_weight"):
            runs.append(queue())
    rig.comfyui.free_memory()
    stock, ours = runs
    assert ours.calls == stock.calls and ours.unet.opaque and "runs inside the block" not in ours.unet.line()
    assert distance(ours.value, stock.value) <= tolerance(unet_dtype())


def test_a_second_unet_is_sped_up_in_its_guider_and_afterwards(rig):
    rig.require("DualModelGuider")
    first, second = model_of(FAST), checkpoint("sdxl_b")
    guider = node.DualModelGuider(model=first, model_negative=second, positive=text("a house"), negative=text("fog"))
    dual = node.SamplerCustomAdvanced(
        noise=node.RandomNoise(noise_seed=1),
        guider=guider,
        sampler=node.KSamplerSelect(sampler_name="euler"),
        sigmas=node.BasicScheduler(model=first, scheduler="simple", steps=2, denoise=0.6),
        latent_image=node.EmptyLatentImage(width=64, height=64),
    )
    both, alone = rig.follows(dual, picture(FAST, model=second, size=(64, 64)))
    assert [report.work_in_graphs > 0.95 for report in (*both.reports, alone.unet)] == [True] * 3


@custom_node
def hooked_everywhere(model):
    """Installs a global hook, which sends every block to stock. Each call logs whether a module is redirected."""

    def apply_model(executor, *args, **kwargs):
        seen = []
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda *_: seen.append(any(REDIRECT in vars(each) for each in blocks))
        ):
            result = executor(*args, **kwargs)
        INTERRUPTIONS.append(any(seen))
        return result

    clone, blocks = model.clone(), model.model.diffusion_model.double_blocks
    clone.add_wrapper("apply_model", apply_model)
    return clone


def test_a_model_of_which_no_block_replays_is_left_alone_for_the_rest_of_its_run(rig, monkeypatch):
    planner_pauses = []
    monkeypatch.setattr(allocations, "unrecorded", lambda: planner_pauses.append(1) or contextlib.nullcontext())
    workflow = drawn_by("flux", IN_FP32, hooked_everywhere, FAST, steps=4, cfg=1.0)
    rig.stock(workflow)
    INTERRUPTIONS.clear()
    (run,) = rig.follows(workflow, in_graphs=False)
    assert INTERRUPTIONS == [True, False, False, False] and len(planner_pauses) == 1
    assert run.unet.work_in_graphs == 0 and list(run.unet.fallbacks) == ["a global torch hook is set"]
    rig.follows(drawn_by("flux", IN_FP32, FAST))


@custom_node
def seeded(model):
    torch.manual_seed(0)  # The LoRA's first values come from the global generator.
    return model


@custom_node
def pictures_to_learn():
    return {"samples": draw("pictures", 2, 4, 8, 8)}


@custom_node
def as_one_tensor(weights):
    return torch.cat([weights[key].detach().float().flatten().cpu() for key in sorted(weights)])


@pytest.mark.every_engine
def test_training_a_lora_runs_as_stock_and_the_next_picture_does_not(rig):
    settings = {"steps": 2, "rank": 2, "learning_rate": 0.01, "training_dtype": "fp32", "lora_dtype": "fp32"}
    latents = node.RebatchLatents(latents=pictures_to_learn(), batch_size=1)
    data = {"latents": latents, "positive": text("a house"), "existing_lora": "[None]"}
    training = node.TrainLoraNode(model=seeded(model_of(FAST)), gradient_checkpointing=True, **data, **settings)
    outputs = rig.comfyui.object_info()["TrainLoraNode"]["output"]
    workflow = as_one_tensor(training[outputs.index("LORA_MODEL")])
    runs = []
    for queue in (lambda: rig.stock(workflow, fresh=True), lambda: rig.ours(workflow)):
        rig.comfyui.free_memory()
        runs.append(queue())
    stock, ours = runs
    assert distance(ours.value, stock.value) <= tolerance(unet_dtype())
    assert not any(report.replays for report in ours.reports) and "being trained" in " ".join(ours.lines)
    rig.comfyui.free_memory()
    rig.follows(picture(FAST, size=(64, 64)))
