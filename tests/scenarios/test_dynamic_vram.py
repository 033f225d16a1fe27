"""Under dynamic VRAM the engine reads ComfyUI's own weights. Without a GPU, a fake of the virtual buffer holds them."""

import sys
from types import SimpleNamespace

import pytest
import torch

from onediff_comfy.deploy.cycle.recording import Replay
from onediff_comfy.engines.cuda import choice, streamed
from onediff_comfy.host import pace
from onediff_comfy.host.vram import budget
from onediff_comfy.host.weights.dynamic import MERGES, DynamicWeights
from support.meddling import meddling
from support.rig import CALLS, distance, vae_dtype
from support.third_party import foreign
from support.transformers import IN_FP32, drawn_by, transformer
from support.transformers import lora as transformer_lora
from support.workflows import (
    FAST,
    checkpoint,
    control,
    custom_node,
    decoded,
    fast_net,
    lora,
    node,
    patch,
    picture,
    stock_net,
)

pytestmark = pytest.mark.usefixtures("dynamic")

PLAIN = picture(FAST)


@pytest.fixture
def built(monkeypatch):
    """A list that grows each time that a replay is bound to a block or a full graph, and with each capture."""
    events = []
    for kind, name in ((Replay, "__init__"), (torch.cuda.CUDAGraph, "capture_begin")):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args, m=method, **kwargs: events.append(m(*args, **kwargs)))
    return events


def unet_buffer():
    import comfy.model_management as manager

    (model,) = (e.model.model for e in manager.current_loaded_models if hasattr(e.model.model, "diffusion_model"))
    return model.dynamic_vbars[manager.get_torch_device()]


@custom_node
def same_module(first, second):
    first, second = (getattr(each, "control_model_wrapped", each).model for each in (first, second))
    return first is second


def test_a_lora_or_an_eviction_builds_and_captures_nothing(rig, built):
    import comfy.model_management as manager

    def workflow(*chain):
        return decoded(picture(*chain, controls=[control()]))

    sequence = [
        workflow(lora("a"), FAST),
        workflow(FAST, lora("conv"), lora("b")),
        workflow(FAST),
        workflow(FAST, lora("a")),
    ]
    for each in sequence:
        rig.stock(each)
    rig.follows(workflow(FAST), workflow(FAST, lora("b")), dtype=vae_dtype())
    assert built
    built.clear()
    runs = rig.follows(*sequence[:2], lambda: unet_buffer().free_memory(1 << 20), *sequence[2:], dtype=vae_dtype())
    assert not built and all(run.unet.joined == 3 for run in runs)
    manager.unload_all_models()
    rig.follows(sequence[1], dtype=vae_dtype())


def test_the_weights_are_not_duplicated(rig):
    assert rig.ours(same_module(checkpoint(), FAST(checkpoint()))).value
    assert rig.ours(same_module(stock_net(), fast_net())).value


def test_a_stock_branch_leaves_its_lora_in_the_buffer(rig):
    rig.follows(PLAIN)
    rig.stock(picture(lora("conv")), fresh=True)
    rig.follows(PLAIN, baseline=picture(lora("conv")))


@custom_node
def evicting(model, for_good):
    """Evicts weights before the second step, without any notification, as ComfyUI does."""

    def predict(executor, x, sigma, options, *args, **kwargs):
        if sigma[0] == options["transformer_options"]["sample_sigmas"][1]:
            unet_buffer().free_memory(1 << 20)
            if not for_good:
                unet_buffer().set_watermark(unet_buffer().max_size)
        return executor(x, sigma, options, *args, **kwargs)

    clone = model.clone()
    clone.add_wrapper("predict_noise", predict)
    return clone


def test_weights_that_are_evicted_in_mid_run_are_uploaded_again(rig):
    (run,) = rig.follows(picture(FAST, lora("conv"), lambda model: evicting(model, False)), baseline=PLAIN)
    assert run.unet.joined == 2


@pytest.fixture
def large_picture(monkeypatch):
    """Treats every picture as large, because a small one is left to stock when graphs do not fit."""
    monkeypatch.setattr(pace, "has_few_tokens", lambda tokens, device: False)


def test_weights_that_no_longer_fit_stream_through_their_own_layers(rig, large_picture):
    (run,) = rig.follows(picture(FAST, lora("conv"), lambda m: evicting(m, True)), baseline=PLAIN, in_graphs=False)
    assert run.unet.called and "so ComfyUI streams them" in run.unet.line()
    rig.follows(picture(FAST, lora("a")), baseline=PLAIN)


@pytest.mark.parametrize("setting", ["ours", "library"])
def test_streamed_layers_take_our_gemm_where_it_is_chosen(rig, large_picture, setting, monkeypatch):
    calls, init = [], streamed.TunedLinears.__init__

    def counting(mode, wins, gemm):
        init(mode, wins, lambda *args: calls.append(1) or gemm(*args))

    monkeypatch.setenv(choice.VARIABLE, setting)
    monkeypatch.setattr(streamed.TunedLinears, "__init__", counting)
    if not torch.cuda.is_available():
        monkeypatch.setattr(streamed, "HALF", (torch.float32,))
    (run,) = rig.follows(picture(FAST, lora("a"), lambda m: evicting(m, True)), baseline=PLAIN, in_graphs=False)
    assert run.unet.called and bool(calls) == (setting == "ours")


def test_a_model_that_starts_to_stream_leaves_the_others_sped_up(rig, large_picture):
    crowded = picture(FAST, lora("conv"), lambda model: evicting(model, True), controls=[control()])
    (run,) = rig.follows(crowded, baseline=picture(controls=[control()]), in_graphs=False)
    assert run.unet.called and "streams them" in run.unet.line() and not run.controlnet.called
    rig.follows(picture(FAST, controls=[control()]))


def controlled(lora_name):
    return picture(FAST, lora(lora_name), controls=[control()])


def test_the_unet_keeps_our_kernels_beside_a_controlnet_too_large(rig, engine_in_use, large_picture, monkeypatch):
    def with_a_huge_controlnet(device):
        models = listed(device)
        for each in models:
            if type(each.module).__name__ == "ControlNet":
                short.setattr(each.buffer, "offset", 1 << 50)
        return models

    rig.stock(controlled("conv"))
    rig.follows(controlled("a"))
    listed = budget._dynamic_models
    with monkeypatch.context() as short:
        short.setattr(budget, "_dynamic_models", with_a_huge_controlnet)
        (run,) = rig.follows(controlled("conv"), baseline=controlled("a"), in_graphs=False)
    assert run.controlnet.called and "so ComfyUI streams them" in run.controlnet.line()
    assert run.unet.in_graphs == run.unet.blocks > 0 and not run.unet.joined
    assert "without CUDA graphs" in run.unet.line() and "VRAM is short" in run.unet.line()
    assert engine_in_use.held_memory() < 1 << 14  # Only address tables remain.
    (run,) = rig.follows(controlled("a"), baseline=controlled("conv"))
    assert "VRAM is short" not in run.unet.line() and "without CUDA graphs" not in run.unet.line()


def test_a_run_whose_unet_does_not_fit_pins_no_model(rig, engine_in_use, monkeypatch):
    import comfy.model_management as manager

    def refuse(*args):
        raise AssertionError("weights were acquired")

    rig.stock(controlled("conv"))
    rig.follows(controlled("a"))
    with monkeypatch.context() as short:
        free = manager.get_free_memory(manager.get_torch_device())
        short.setattr(budget, "sampling_activations", lambda latent, dynamic: 2 * free)
        short.setattr(DynamicWeights, "acquire", refuse)
        (run,) = rig.follows(controlled("conv"), baseline=controlled("a"), in_graphs=False)
    assert all("so ComfyUI streams them" in report.line() for report in (run.unet, run.controlnet))
    assert engine_in_use.held_memory() < 1 << 14  # Only address tables remain.
    rig.follows(controlled("a"), baseline=controlled("conv"))


def test_our_memory_is_freed_before_weights_stream(rig, monkeypatch):
    monkeypatch.setattr(budget, "_MIN_GRAPH_BUDGET", 1)
    rig.follows(picture(FAST, lora("conv"), lambda model: evicting(model, True)), baseline=PLAIN)


def test_our_memory_is_kept_while_pages_can_be_evicted(rig, engine_in_use):
    import comfy.model_management as manager

    rig.follows(PLAIN)
    held = engine_in_use.held_memory()
    entry, _ = budget._entry("cuda", manager.get_torch_device())
    assert not entry.model_unload(unet_buffer().loaded_size()) and engine_in_use.held_memory() == held > 0
    evictable = sum(each.buffer.loaded_size() for each in budget._dynamic_models(manager.get_torch_device()))
    assert not entry.model_unload(evictable + held // 2)
    assert engine_in_use.held_memory() == 0


@custom_node
def first_block_cache(model):
    """Imitates WaveSpeed, whose wrapper holds the UNet that it was given and swaps its forward for each call."""
    unet, clone = model.get_model_object("diffusion_model"), model.clone()

    def wrapper(apply_model, call):
        CALLS.append("wrapper")
        layer = unet.middle_block[0]
        forward, layer.forward = layer.forward, lambda *args: -forward(*args)
        try:
            return apply_model(call["input"], call["timestep"], **call["c"])
        finally:
            del layer.forward

    clone.set_model_unet_function_wrapper(wrapper)
    return clone


def test_a_wrapper_before_our_node_that_holds_the_unet(rig):
    (run,) = rig.follows(picture(first_block_cache, FAST), baseline=PLAIN, in_graphs=False)
    assert run.unet.in_graphs == run.unet.blocks - 1


def circular(network):
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"


def hooked(network):
    network.middle_block[0].register_forward_hook(lambda module, args, result: -result)


def with_another_layer(network):
    network.middle_block.append(torch.nn.Tanh())


def with_another_class(network):
    class Inverting(type(network.middle_block[0])):
        def forward(self, *args):
            return -super().forward(*args)

    network.middle_block[0].__class__ = Inverting


def with_other_weights(network):
    conv = network.middle_block[0].out_layers[3]
    conv.weight = torch.nn.Parameter(-2 * conv.weight, requires_grad=False)


CHANGES = {c.__name__: c for c in (circular, hooked, with_another_layer, with_another_class, with_other_weights)}


@custom_node
def changed_in_place(loaded, kind):
    """Modifies the loader's own module in place, as many packs do."""
    CHANGES[kind](loaded.control_model if hasattr(loaded, "control_model") else loaded.model.diffusion_model)
    return loaded


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_in_place_before_our_node_takes_effect(rig, kind):
    changed = picture(FAST, model=changed_in_place(node.UNETLoader(unet_name="unet.safetensors"), kind))
    rig.stock(changed)
    rig.stock(PLAIN, fresh=True)  # The executor's cache drops the changed model.
    (run,) = rig.follows(changed, baseline=PLAIN, in_graphs=False)
    assert run.unet.in_graphs >= run.unet.blocks - 1 > 0


def test_a_controlnet_changed_in_place_after_its_first_run(rig):
    net = node.ControlnetSpeedup(control_net=changed_in_place(stock_net(), "circular"))
    plain, changed = picture(FAST, controls=[control()]), picture(FAST, controls=[control(net)])
    rig.stock(plain)
    rig.stock(changed)
    rig.stock(PLAIN, fresh=True)  # The executor's cache drops the changed ControlNet.
    rig.follows(plain, changed)


@pytest.mark.gpu
def test_a_control_lora_with_a_lora_gives_stocks_picture(rig):
    controls = [control(fast_net("control_lora"))]
    runs = rig.follows(*(picture(FAST, *c, controls=controls) for c in ([], [lora("conv")])), in_graphs=False)
    assert all(run.unet.in_graphs == run.unet.blocks > 0 for run in runs)


@pytest.mark.parametrize("kind", ["scaled_weights", "scaled_norms", "replaced_norms"])
@pytest.mark.parametrize("chain", [[], [foreign("uses_numpy")]], ids=["as a full graph", "with graph breaks"])
def test_a_write_in_mid_run_takes_effect(rig, kind, chain):
    """Graphs read our copies of the small weights, so those copies must be refreshed."""
    meddled = picture(FAST, *chain, meddling(kind, "later steps"), steps=5)
    rig.follows(picture(FAST, *chain, steps=5), meddled, picture(FAST, *chain, steps=5))


@pytest.mark.gpu
def test_fp8_storage_runs_in_graphs(rig):
    model = node.UNETLoader(unet_name="unet.safetensors", weight_dtype="fp8_e4m3fn")
    rig.follows(picture(FAST, model=model), baseline=PLAIN)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_a_lora_on_fp8_storage_is_rounded_when_stock_rounds_it(rig, family):
    """Stock's first call computes with the merged weights, and its later calls with them rounded to fp8."""
    if family == "sdxl":
        model = node.UNETLoader(unet_name="unet.safetensors", weight_dtype="fp8_e4m3fn")
        workflow = picture(FAST, lora("a"), model=model)
    else:
        workflow = drawn_by("flux", IN_FP32, FAST, transformer_lora("flux"), model=transformer("flux", "fp8_e4m3fn"))
    stock = [rig.stock(workflow, fresh=True) for _ in range(2)]
    rig.comfyui.free_memory()
    first, second = (rig.ours(workflow) for _ in range(2))
    assert distance(first.value, stock[0].value) < distance(stock[1].value, stock[0].value) / 2
    assert distance(second.value, stock[1].value) < distance(stock[0].value, stock[1].value) / 2
    assert (first.unet.stock_calls, second.unet.stock_calls) == (1, 0) and first.unet.replays
    assert MERGES.cause in first.unet.notes


def test_a_patched_schedule(rig):
    edm = picture(FAST, patch("ModelSamplingContinuousEDM", sampling="edm"))
    rig.stock(edm)
    rig.comfyui.free_memory()
    rig.follows(edm)


@pytest.mark.parametrize("name", ["vbar_fault", "vbar_signature_compare"])
def test_a_comfyui_that_lacks_a_name_gives_stock_and_says_so(rig, monkeypatch, name):
    model_vbar = sys.modules["comfy_aimdo"].model_vbar  # ComfyUI's own modules have imported it already.
    renamed = SimpleNamespace(**{key: value for key, value in vars(model_vbar).items() if key != name})
    others = vars(sys.modules["comfy_aimdo"])
    monkeypatch.setitem(sys.modules, "comfy_aimdo", SimpleNamespace(**others | {"model_vbar": renamed}))
    (run,) = rig.follows(picture(FAST, lora("a")), baseline=PLAIN, in_graphs=False)
    assert not run.unet.replays and "this ComfyUI lacks" in run.unet.line() and name in run.unet.line()


@pytest.mark.gpu
def test_an_allocation_over_budget_during_a_capture(rig, monkeypatch):
    """Dynamic VRAM is told to keep a terabyte free, so it wants to evict at every allocation."""
    from comfy_aimdo import control as aimdo

    begin, end, captures = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end, []

    def squeezed_begin(graph, *args, **kwargs):
        begin(graph, *args, **kwargs)
        aimdo.lib.set_simple_vram_headroom(1 << 40)

    def relieved_end(graph):
        aimdo.lib.set_simple_vram_headroom(256 << 20)
        captures.append(end(graph))

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", squeezed_begin)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", relieved_end)
    (run,) = rig.follows(picture(FAST, controls=[control()]), baseline=PLAIN)
    assert len(captures) == 2 and run.unet.joined == run.controlnet.joined == 2
