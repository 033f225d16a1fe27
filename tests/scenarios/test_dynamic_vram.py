"""Under dynamic VRAM our nodes work on a second module, which must lose nothing that was done to the first.

Where ComfyUI has the feature but it is off, as on a CPU, the models only claim to be dynamic, and only to our nodes.
"""

import pytest
import torch

from onediff_comfy.host.weights import residency
from support.rig import distance, has_dynamic_vram, tolerance, unet_dtype, vae_dtype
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
    sag,
    stock_net,
)

PLAIN = picture(FAST)


@pytest.fixture(autouse=True)
def dynamic(rig, monkeypatch):
    from comfy.model_patcher import ModelPatcher
    from comfy_execution.utils import get_executing_context

    if not hasattr(ModelPatcher, "is_dynamic"):
        pytest.skip(f"ComfyUI {rig.comfyui.version} has no dynamic VRAM")
    given = {}

    def is_dynamic(patcher):
        context = get_executing_context()
        ours = context is not None and "Speedup" in context.node_id
        return ours and given.setdefault(context, id(patcher.model)) == id(patcher.model)

    if not has_dynamic_vram():
        monkeypatch.setattr(ModelPatcher, "is_dynamic", is_dynamic)


@custom_node
def same_module(first, second):
    first, second = (getattr(each, "control_model_wrapped", each).model for each in (first, second))
    return first is second


def test_all_three_models_are_sped_up_with_loras_and_patches_from_before(rig):
    def workflow(*chain):
        return decoded(picture(*chain, controls=[control()]))

    sampling = patch("ModelSamplingDiscrete", sampling="v_prediction")
    _, *later = rig.follows(
        workflow(FAST),
        workflow(lora("a"), FAST),
        workflow(lora("conv"), patch("FreeU_V2"), sampling, FAST, lora("b")),
        workflow(FAST),
        dtype=vae_dtype(),
    )
    assert not any(run.recordings for run in later)
    assert not rig.ours(same_module(checkpoint(), FAST(checkpoint()))).value
    assert not rig.ours(same_module(stock_net(), fast_net())).value


def test_the_file_is_read_again_only_once(rig):
    assert rig.ours(same_module(FAST(checkpoint()), FAST(sag()(checkpoint())))).value


def test_a_model_that_stock_has_already_run_with_a_lora(rig):
    rig.comfyui.free_memory()
    rig.stock(picture(lora("conv"), controls=[control()]), fresh=True)
    rig.follows(picture(FAST, controls=[control()]), baseline=picture(lora("conv"), controls=[control()]))


def test_comfyui_can_still_unload_our_copies_once_our_nodes_are_gone(rig):
    import comfy.model_management as manager

    workflow = decoded(picture(FAST, lora("conv"), controls=[control()]))
    rig.comfyui.free_memory()
    rig.follows(workflow, dtype=vae_dtype())
    rig.stock(workflow, fresh=True)
    copies = [base.model for base, _ in residency._resident.values()]
    listed = [entry.model.model for entry in manager.current_loaded_models if entry.model_loaded_memory()]
    assert len(copies) == 3 and all(copy in listed for copy in copies)

    manager.unload_all_models()
    assert all(not copy.model_loaded_weight_memory and not next(copy.parameters()).is_cuda for copy in copies)
    rig.follows(picture(FAST, controls=[control()]), baseline=workflow.inputs["samples"])


def leave_a_card_for(monkeypatch, size):
    import comfy.model_management as manager

    total = manager.get_total_memory

    def small(device=None, torch_total_too=False):
        return total(device, True) if torch_total_too else manager.minimum_inference_memory() + size

    monkeypatch.setattr(manager, "get_total_memory", small)


@custom_node
def bytes_loaded(model):
    return sum(weight.numel() for weight in model.model.parameters()) * model.model_dtype().itemsize


def test_models_stay_dynamic_on_a_card_that_would_evict_their_copies(rig, monkeypatch):
    workflow = decoded(picture(FAST, controls=[control()]))
    leave_a_card_for(monkeypatch, 1.2 * rig.ours(bytes_loaded(checkpoint())).value)
    (run,) = rig.follows(workflow, in_graphs=False, dtype=vae_dtype())
    assert len(run.statuses) == 3 and all("too small to keep it loaded" in status for status in run.statuses)


def test_a_booster_is_applied_wherever_the_unet_fits(rig, monkeypatch):
    leave_a_card_for(monkeypatch, 1.2 * rig.ours(bytes_loaded(checkpoint())).value)
    booster = node.OneDiffModelBooster(deepcache_booster=node.OneFlowDeepcacheBooster(cache_interval=2))
    run = rig.ours(picture(patch("ModelSpeedup", custom_booster=booster)))
    assert run.unet.replays and distance(run.value, rig.stock(PLAIN).value) > 1e-3


def test_a_wider_dtype_in_the_file_takes_no_more_room():
    layer = torch.nn.Linear(8, 8, bias=False)
    layer.weight_comfy_model_dtype = torch.float16
    assert residency._size(layer) == 128


def circular(network):
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"


def hooked(network):
    network.middle_block[0].register_forward_hook(lambda module, args, result: -result)


def with_own_forward(network):
    forward = network.middle_block[0].forward
    network.middle_block[0].forward = lambda *args: -forward(*args)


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


CHANGES = {
    change.__name__: change
    for change in (circular, hooked, with_own_forward, with_another_layer, with_another_class, with_other_weights)
}


@custom_node
def changed_in_place(loaded, kind):
    """Many packs change the loader's own module."""
    CHANGES[kind](loaded.control_model if hasattr(loaded, "control_model") else loaded.model.diffusion_model)
    return loaded


@pytest.fixture
def discarded_afterwards(rig):
    yield
    rig.comfyui.free_memory()


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_in_place_before_our_node_is_not_lost(rig, kind, discarded_afterwards):
    model = node.UNETLoader(unet_name="unet.safetensors")
    changed = picture(FAST, model=changed_in_place(model, kind))
    rig.stock(changed)
    rig.stock(PLAIN, fresh=True)  # The executor's cache drops the changed model.
    rig.follows(picture(FAST, model=model))
    (run,) = rig.follows(changed, baseline=PLAIN, in_graphs=False)
    assert "put this node before it" in run.unet.line()


def test_a_controlnet_changed_in_place_after_its_first_run(rig, discarded_afterwards):
    net = node.ControlnetSpeedup(control_net=changed_in_place(stock_net(), "circular"))
    plain = picture(FAST, controls=[control()])
    changed = picture(FAST, controls=[control(net)])
    rig.stock(plain)
    rig.stock(changed)
    rig.stock(PLAIN, fresh=True)  # The executor's cache drops the changed ControlNet.
    rig.follows(plain, changed, in_graphs=False)


def test_a_control_lora_beside_a_lora_is_owned_up_to(rig):
    controls = [control(fast_net("control_lora"))]
    plain, patched = (rig.ours(picture(FAST, *chain, controls=controls)).unet for chain in ([], [lora("conv")]))
    assert not plain.notes and "the picture of --disable-dynamic-vram" in patched.line()


def test_a_schedule_that_stock_has_run_with_leaves_no_trace(rig, discarded_afterwards):
    edm = patch("ModelSamplingContinuousEDM", sampling="edm")
    rig.comfyui.free_memory()
    plain = rig.stock(PLAIN, fresh=True).value
    rig.comfyui.free_memory()
    assert distance(rig.stock(picture(edm), fresh=True).value, plain) > 0.1
    run = rig.ours(PLAIN)
    run.assert_all_in_graphs(rig.engine)
    assert distance(run.value, plain) <= tolerance(unet_dtype())
    assert distance(rig.stock(PLAIN, fresh=True).value, plain) <= tolerance(unet_dtype())
