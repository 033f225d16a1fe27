"""From its second call on, a model without opaque patches is one graph, which must still follow every change."""

import pytest
import torch

from onediff_comfy.deploy.guards.guard import Guard
from onediff_comfy.deploy.model import full_graph
from onediff_comfy.engines.cuda import engine, plan
from onediff_comfy.engines.cuda.executable import CudaBoundGraph
from support.third_party import resident
from support.workflows import FAST, control, custom_node, lora, patch, picture, sag


def test_a_full_graph_is_bit_identical(rig, engine_in_use, monkeypatch):
    workflow = picture(FAST, sag(), controls=[control()], steps=4)
    (full,) = rig.follows(workflow, baseline=picture(controls=[control()], steps=4), thresholds=True)
    assert full.unet.joined == full.controlnet.joined == 6 and full.unet.converted == {"SAG"}
    again = rig.ours(workflow)
    assert again.unet.joined == again.controlnet.joined == 8
    monkeypatch.setattr(type(engine_in_use), "full_graphs", False)
    apart = rig.ours(workflow)
    assert apart.unet.joined == 0 and apart.unet.replays == again.unet.replays
    assert torch.equal(apart.value, full.value) and torch.equal(apart.value, again.value)


def test_a_full_graph_waits_for_a_second_run_at_its_size_or_for_a_long_one(rig, monkeypatch):
    monkeypatch.setattr(full_graph, "_CALLS_IN_A_LONG_RUN", 5)
    first, second, other, long = (
        rig.ours(picture(FAST, **settings))
        for settings in ({"steps": 3}, {"steps": 3}, {"size": (136, 72)}, {"size": (88, 120), "steps": 8})
    )
    assert not first.unet.joined and second.unet.joined and not other.unet.joined and 0 < long.unet.joined <= 3
    assert first.unet.replays and torch.equal(first.value, second.value)


def test_a_call_that_is_too_large_is_tried_as_a_full_graph_only_once(rig, monkeypatch):
    attempts = []
    monkeypatch.setattr(plan, "_LARGEST_IN_A_FULL_GRAPH", 0)
    monkeypatch.setattr(engine, "full_graph_plan", lambda *args: attempts.append(1) or plan.full_graph_plan(*args))
    runs = rig.follows(picture(FAST), picture(FAST, seed=2))
    assert len(attempts) == 1 and not any(run.unet.joined for run in runs)


@pytest.fixture
def little_vram():
    """Limits VRAM, because under cudaMallocAsync cuDNN's search allocates all it can, and tests share the GPU."""
    torch.cuda.set_per_process_memory_fraction(min(1.0, 4e9 / torch.cuda.mem_get_info()[1]))
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_captures_survive_cudnns_search(rig, little_vram, monkeypatch):
    """ComfyUI's bare `--fast` enables cuDNN's algorithm search, which would make a capture fail."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    for size in ((136, 72), (88, 120)):
        rig.comfyui.free_memory()
        run = rig.ours(picture(FAST, sag(), controls=[control()], size=size, steps=4))  # Before stock has searched.
        run.assert_all_in_graphs(rig.engine)
        assert run.unet.joined == 6 and not run.unet.notes and not run.controlnet.notes


def test_a_full_graph_follows_loras_hints_and_passes(rig):
    pag = patch("PerturbedAttentionGuidance")
    runs = rig.follows(
        picture(FAST, controls=[control()]),
        picture(FAST, controls=[control(strength=0.3)]),
        picture(lora("a"), FAST, controls=[control(strength=0.3)]),
        picture(lora("b"), FAST, pag, controls=[control(strength=0.3)]),
    )
    assert all(run.unet.joined and run.controlnet.joined for run in runs)


def _hook(unet):
    return unet.out[2].register_forward_hook(lambda module, args, result: -result).remove


def _attribute(unet):
    unet.out[2].padding_mode = "circular"
    return lambda: setattr(unet.out[2], "padding_mode", "zeros")


def _moved_weight(unet):
    weight = unet.out[2].weight
    old, weight.data = weight.data, -weight.data
    return lambda: setattr(weight, "data", old)


def _freed_weight(unet):
    weight = unet.out[2].weight
    weight.data = -weight.data
    return lambda: setattr(weight, "data", -weight.data)


def _root_attribute(unet):
    unet.predict_codebook_ids, vars(unet)["id_predictor"] = True, lambda h: h[:, :4]

    def undo():
        unet.predict_codebook_ids = False
        del vars(unet)["id_predictor"]

    return undo


CHANGES = {change.__name__: change for change in (_hook, _attribute, _moved_weight, _freed_weight, _root_attribute)}


@custom_node
def changed_in_the_fourth_step(model, change):
    def predict(executor, x, sigma, options, *args, **kwargs):
        if sigma[0] != options["transformer_options"]["sample_sigmas"][3]:
            return executor(x, sigma, options, *args, **kwargs)
        undo = CHANGES[change](executor.class_obj.model_patcher.model.diffusion_model)
        try:
            return executor(x, sigma, options, *args, **kwargs)
        finally:
            undo()

    clone = model.clone()
    clone.add_wrapper("predict_noise", predict)
    return clone


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_run(rig, change):
    workflow = picture(resident, FAST, lambda model: changed_in_the_fourth_step(model, change), steps=5)
    (run,) = rig.follows(workflow, baseline=picture(steps=5), in_graphs=False)
    assert 0 < run.unet.joined < 5


@pytest.fixture
def events(monkeypatch):
    """Logs each launch of a full graph and each guard check, in order."""
    seen, launch, holds = [], CudaBoundGraph.__call__, Guard.holds

    def noted_launch(runner, *args):
        if runner._executable.plan.is_full_graph:
            seen.append("launch")
        return launch(runner, *args)

    monkeypatch.setattr(CudaBoundGraph, "__call__", noted_launch)
    monkeypatch.setattr(Guard, "holds", lambda guard: seen.append("guard") or holds(guard))
    return seen


def test_a_captured_graph_is_launched_first_and_checked_afterwards(rig, events):
    workflow = picture(FAST, controls=[control()], steps=4)
    rig.follows(workflow, baseline=picture(steps=4))
    rig.ours(workflow)
    controlnet, unet = ["guard", "launch", "guard"], ["launch", "guard"]  # The first guard is the hint's.
    assert events[-15:] == 3 * [*controlnet, *unet]


@pytest.mark.parametrize(("change", "is_launched"), [("_moved_weight", True), ("_freed_weight", False)])
def test_a_graph_is_not_launched_on_memory_that_was_freed(rig, events, monkeypatch, change, is_launched):
    edit = CHANGES[change]
    monkeypatch.setitem(CHANGES, change, lambda unet: events.clear() or edit(unet))
    workflow = picture(resident, FAST, lambda model: changed_in_the_fourth_step(model, change), steps=4)
    rig.follows(workflow, baseline=picture(steps=4), in_graphs=False)
    assert ("launch" in events) == is_launched and "guard" in events


@custom_node
def negated_for_this_run(model):
    def sample(executor, guider, *args):
        weight = guider.model_patcher.model.diffusion_model.out[2].weight
        weight.neg_()
        try:
            return executor(guider, *args)
        finally:
            weight.neg_()

    clone = model.clone()
    clone.add_wrapper("sampler_sample", sample)
    return clone


def test_weights_written_in_place_between_runs(rig):
    _, written, _ = rig.follows(*(picture(resident, FAST, *more) for more in ([], [negated_for_this_run], [])))
    assert written.unet.joined == 3
