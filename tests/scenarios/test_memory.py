"""Our memory is declared to ComfyUI, bounded and released, and ComfyUI may move the weights at any time."""

import ctypes
import gc
import sys
import weakref

import pytest
import torch

from onediff_comfy.deploy import backends
from onediff_comfy.deploy.cycle import cache
from onediff_comfy.deploy.cycle.recording import Recording, Replay
from onediff_comfy.deploy.model import full_graph
from onediff_comfy.host import pace
from onediff_comfy.host.vram import budget
from support.full_card import leave_no_room
from support.rig import has_dynamic_vram, vae_dtype
from support.third_party import foreign, resident
from support.workflows import FAST, control, custom_node, decoded, fast_net, lora, node, picture, sag

PLAIN = picture(FAST)
MB = 1 << 20


def declared():
    import comfy.model_management as manager

    _, companion = budget._entry("cuda", manager.get_torch_device())
    return [loaded for loaded in manager.current_loaded_models if loaded.model is companion]


@pytest.mark.parametrize(
    "workflow", [PLAIN, picture(controls=[control()]), decoded(picture())], ids=["UNet", "ControlNet", "VAE"]
)
def test_our_memory_is_declared_and_freed_when_comfyui_unloads(rig, workflow):
    import comfy.model_management as manager

    engine = backends.ENGINES["cuda"]
    manager.unload_all_models()
    (first,) = rig.follows(workflow, dtype=vae_dtype())
    (companion,) = declared()
    assert companion.model_loaded_memory() == engine.held_memory() > 0

    rig.stock(PLAIN, fresh=True)  # A sibling clone is now the one loaded.
    manager.unload_all_models()
    assert engine.held_memory() == 0 and not declared()
    (second,) = rig.follows(workflow, dtype=vae_dtype())
    assert second.recordings == 0 and torch.equal(second.value, first.value)


def test_the_budget_leaves_the_headroom_that_the_user_asked_for(rig, engine_in_use, monkeypatch):
    import comfy.model_management as manager
    from comfy.cli_args import args

    device, rooms = manager.get_torch_device(), []
    monkeypatch.setattr(manager, "get_free_memory", lambda device: 8 << 30)
    for gibibytes in (0, 1.5):
        monkeypatch.setattr(args, "vram_headroom", gibibytes, raising=False)
        rooms.append(budget.allow(engine_in_use, "UNet", torch.nn.Module(), device, 0).nbytes)
    assert rooms[0] - rooms[1] == 1536 * MB


def test_comfyui_can_take_part_of_our_memory(rig, monkeypatch):
    monkeypatch.setattr(budget, "_dynamic_models", lambda device: [])  # Nothing else can be evicted.
    engine = backends.ENGINES["cuda"]
    rig.follows(PLAIN)
    held = engine.held_memory()
    declared()[0].model_unload(held // 2)
    assert engine.held_memory() <= held - held // 2
    rig.follows(picture(FAST, lora("conv"), steps=16), baseline=picture(steps=16))


@pytest.mark.parametrize(("workflow", "model"), [(PLAIN, "SDXL"), (decoded(picture()), "AutoencoderKL")])
def test_our_memory_can_make_room_for_our_own_model(rig, workflow, model, monkeypatch):
    import comfy.model_management as manager

    load, evictable = manager.LoadedModel.model_load, []

    def watched_load(loaded, *args, **kwargs):
        if type(loaded.model.model).__name__ == model:
            evictable.extend(entry.model_loaded_memory() for entry in declared())
        return load(loaded, *args, **kwargs)

    rig.ours(workflow)
    held = backends.ENGINES["cuda"].held_memory()
    monkeypatch.setattr(manager.LoadedModel, "model_load", watched_load)
    rig.ours(workflow)
    assert evictable == [held] and held > 0


def test_a_brief_run_after_comfyui_took_our_memory_is_sped_up(rig):
    import comfy.model_management as manager

    def short_of_vram():
        entry = declared()[0]
        if entry.model_unload(1e28):
            manager.current_loaded_models.remove(entry)
        assert backends.ENGINES["cuda"].held_memory() == 0

    brief, other = picture(FAST, controls=[control()]), picture(FAST, lora("a"), controls=[control()])
    _, *pressed = rig.follows(brief, short_of_vram, other, short_of_vram, brief)
    assert all(run.unet.joined and not run.recordings for run in pressed)


def test_a_small_picture_without_room_for_graphs_is_left_to_stock(rig, monkeypatch):
    if has_dynamic_vram():
        pytest.skip("our kernels gain over dynamic VRAM's layers even without graphs")

    def workflow(name):
        return picture(FAST, lora(name), controls=[control()])

    rig.follows(workflow("a"))
    with monkeypatch.context() as short:
        leave_no_room(short, small_picture=True)
        (run,) = rig.follows(workflow("conv"), baseline=workflow("a"), in_graphs=False)
        for report in (run.unet, run.controlnet):
            assert not report.replays and "VRAM is too short for graphs" in report.line()
        assert backends.ENGINES["cuda"].held_memory() == 0
    rig.follows(workflow("a"), baseline=workflow("conv"))


@pytest.mark.gpu
def test_only_a_latent_that_keeps_the_gpu_busy_runs_without_graphs():
    assert pace.has_few_tokens(16 * 16, torch.device("cuda"))
    assert not pace.has_few_tokens(16 * 64 * 64, torch.device("cuda"))


def test_without_room_for_copies_the_picture_still_follows_a_lora(rig, monkeypatch):
    with monkeypatch.context() as short:
        leave_no_room(short, small_picture=False)
        for run in rig.follows(PLAIN, picture(FAST, lora("conv"))):
            assert "VRAM is short" in run.unet.line() and not run.unet.joined
        assert backends.ENGINES["cuda"].held_memory() < 1 << 14  # Only address tables remain.
    (run,) = rig.follows(PLAIN)
    assert "VRAM is short" not in run.unet.line() and run.unet.joined


_watched = []


@custom_node
def watched(samples, model, control_net, vae):
    """Takes a weak reference to each network and to one of its inner blocks."""
    networks = (model.model.diffusion_model, control_net.control_model_wrapped.model, vae.patcher.model)
    _watched[:] = [weakref.ref(module) for network in networks for module in (network, [*network.modules()][-1])]
    return samples


@pytest.mark.every_engine
def test_no_model_outlives_free_memory(rig):
    """Runs stock first: under dynamic VRAM, the models of a process's first queue leak even without our nodes."""
    rig.stock(picture(), fresh=True)
    rig.comfyui.free_memory()
    net, family = fast_net("tiny_controlnet_b"), "sdxl_b"
    latent = picture(lora("a"), FAST, sag(), foreign("draws_noise"), family=family, controls=[control(net)], steps=2)
    pictures = decoded(latent, family)
    run = rig.ours(watched(pictures, latent.inputs["model"], net, pictures.inputs["vae"]))
    run.assert_all_in_graphs(rig.engine)
    assert all(reference() is not None for reference in _watched)
    rig.comfyui.free_memory()
    for _ in range(2):  # Blocks are keyed by their model, so they are freed one collection later.
        gc.collect()
    assert [reference() for reference in _watched] == [None] * 6


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


def test_the_weights_of_a_model_are_freed_as_soon_as_the_next_workflow_drops_it(rig, no_collections):
    net, family = fast_net("tiny_controlnet_b"), "sdxl_b"
    latent = picture(FAST, family=family, controls=[control(net)])
    pictures = decoded(latent, family)
    run = rig.ours(watched(pictures, latent.inputs["model"], net, pictures.inputs["vae"]))
    assert run.unet.joined or rig.engine != "cuda"
    assert all(reference() is not None for reference in _watched)
    rig.ours(PLAIN)
    assert [reference() for reference in _watched] == [None] * 6


@custom_node
def half_unloaded(model):
    """Offloads half of the weights after the first step, without notice, as when another model needs VRAM."""

    def predict(executor, x, sigma, options, *args, **kwargs):
        patcher = executor.class_obj.model_patcher
        if sigma[0] == options["transformer_options"]["sample_sigmas"][1]:
            patcher.partially_unload(patcher.offload_device, patcher.loaded_size() // 2)
        return executor(x, sigma, options, *args, **kwargs)

    clone = model.clone()
    clone.add_wrapper("predict_noise", predict)
    return clone


def test_half_of_the_weights_are_offloaded_in_mid_run(rig):
    model = node.UNETLoader(unet_name="unet.safetensors")
    workflow = picture(resident, lora("conv"), FAST, half_unloaded, model=model)
    run, after = rig.follows(workflow, picture(resident, lora("a"), FAST, model=model), in_graphs=False)
    assert 0 < run.unet.in_graphs < run.unet.blocks
    after.assert_all_in_graphs(rig.engine)


@custom_node
def weights_pinned(samples, model):
    return len(model.pinned)


@pytest.mark.gpu
def test_offloaded_weights_are_pinned_again_after_our_node_is_replaced(rig, monkeypatch):
    import comfy.model_management as manager

    if manager.MAX_PINNED_MEMORY <= 0:
        pytest.skip("this ComfyUI pins no memory")
    rig.comfyui.free_memory()
    monkeypatch.setattr(manager, "vram_state", manager.VRAMState.NO_VRAM)
    latents = picture(resident, FAST), picture(resident, sag(), FAST)
    before, after = (rig.ours(weights_pinned(latent, latent.inputs["model"])).value for latent in latents)
    rig.comfyui.free_memory()
    assert after >= before > 0


@pytest.mark.gpu
def test_weights_that_stay_offloaded(rig, monkeypatch):
    import comfy.model_management as manager

    def workflow(name):
        return picture(resident, FAST, lora(name), controls=[control()])

    rig.follows(workflow("a"))
    with monkeypatch.context() as low:
        manager.unload_all_models()
        low.setattr(manager, "vram_state", manager.VRAMState.NO_VRAM)
        for run in rig.follows(workflow("conv"), workflow("a"), in_graphs=False):
            assert any("weights are not all on" in reason for reason in run.unet.fallbacks)
    manager.unload_all_models()
    rig.follows(workflow("conv"), baseline=workflow("a"))


@pytest.mark.parametrize("any_size", [True, False], ids=["any size", "per size"])
def test_cycling_through_sizes_does_not_leak(rig, engine_in_use, monkeypatch, any_size):
    def after_a_round():
        workflows = [picture(FAST, size=(32 * width, 32), cfg=1.0, steps=1) for width in range(2, 6)]
        runs = [rig.ours(workflow) for workflow in workflows]
        gc.collect()
        return sum(run.recordings for run in runs), sum(type(item) in (Recording, Replay) for item in gc.get_objects())

    monkeypatch.setattr(engine_in_use, "any_size", any_size)
    monkeypatch.setattr(cache.entries, "_capacity", 40)  # It holds two sizes of a model that is recorded per size.
    monkeypatch.setattr(full_graph, "MAX_FULL_GRAPHS", 2)
    (_, first), (built, second) = after_a_round(), after_a_round()
    assert 0 < second <= first and (built == 0) == any_size


def vram():
    """Returns this process's VRAM use. Under cudaMallocAsync, the driver owns the memory of graphs, not torch."""
    torch.cuda.synchronize()
    reserved_for_graphs, attribute = ctypes.c_uint64(), 2
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    assert not driver.cuDeviceGetGraphMemAttribute(
        torch.cuda.current_device(), attribute, ctypes.byref(reserved_for_graphs)
    )
    return torch.cuda.memory_reserved() + reserved_for_graphs.value


@pytest.mark.gpu
def test_vram_comes_back_after_free_memory(rig):
    workflows = [
        decoded(picture(FAST, lora(name), controls=[control()], size=size, batch=2, steps=2))
        for name, size in [("a", (1024, 1024)), ("conv", (832, 1216))]
    ]
    rig.comfyui.free_memory()
    start = vram()
    rig.stock(workflows[0], fresh=True)
    rig.comfyui.free_memory()
    stock = vram()
    for workflow in workflows:
        rig.ours(workflow).assert_all_in_graphs(rig.engine)
    assert vram() > stock + 100 * MB
    rig.comfyui.free_memory()
    assert vram() <= stock + 200 * MB and vram() <= start + 200 * MB
    assert backends.ENGINES["cuda"].held_memory() == 0


@pytest.mark.gpu
def test_ram_and_vram_are_stable_after_two_hundred_sizes(rig):
    used, alive = [], []
    for number in range(200):
        size = 128 + 8 * (number % 20), 128 + 8 * (3 * (number // 20) % 10)
        workflow = picture(FAST, size=size, cfg=1.0, steps=2)
        rig.follows(workflow) if number % 50 == 49 else rig.ours(workflow).assert_all_in_graphs(rig.engine)
        torch.cuda.empty_cache()
        used.append(vram())
        if number % 100 == 99:
            gc.collect()
            alive.append(len(gc.get_objects()))
    assert max(used[100:]) <= max(used[:100]) + 64 * MB, [nbytes // MB for nbytes in used]
    assert alive[1] <= 1.02 * alive[0]
