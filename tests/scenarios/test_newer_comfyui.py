"""Blocks that are passed functions and Enum members, call comfy-kitchen, or hold the checkpoint's own attention."""

import copy
from functools import partial

import pytest

from onediff_comfy.engines.cuda import called_layers
from onediff_comfy.host.weights import layers
from support import newer_comfyui
from support.newer_comfyui import core, newer_model
from support.rig import CALLS
from support.workflows import FAST, custom_node, picture

SIZES = (128, 128), (192, 128), (128, 256)


@pytest.fixture(autouse=True)
def newer(rig, monkeypatch):
    newer_comfyui.install(monkeypatch)
    rig.comfyui.free_memory()
    yield
    rig.comfyui.free_memory()


def drawn(model, *chain, **rest):
    return picture(*chain, model=model, **rest)


def with_own_network(model):
    clone, network = model.clone(), copy.deepcopy(model.get_model_object("diffusion_model"))
    clone.add_object_patch("diffusion_model", network)
    return clone, network


@custom_node
def with_option(model, name, gain):
    def attend(q, k, v, choice):
        CALLS.append((type(q.shape[1]), type(choice).__name__))
        return core().scaled_attention(q, k, v, choice, gain=gain, options={})

    def override(function, q, *args, **kwargs):
        CALLS.append(type(q.shape[1]))
        return gain * function(q, *args, **kwargs)

    clone = model.clone()
    clone.model_options["transformer_options"][name] = attend if name == "attend" else override
    return clone


OVERRIDDEN = partial(with_option, name="optimized_attention_override", gain=2.0)


@custom_node
def with_replaced_attention(model, gain):
    """Replaces the attention's forward, and sets an attribute on the attention that the block itself reads."""

    def forward(self, x, attend, transformer_options):
        CALLS.append((attend.__closure__ is not None, "sigmas" in transformer_options))
        return 2 * type(self).forward(self, x, attend, transformer_options)

    clone, network = with_own_network(model)
    for number, block in enumerate(network.blocks):
        block.attn.forward, block.attn.gain = partial(forward, block.attn), gain**number
    return clone


@pytest.mark.parametrize("passes", ["closure", "segments", "partial"])
def test_a_trusted_function_is_traced_with_its_tensors_as_inputs(rig, compiled, passes):
    model = newer_model(passes)
    first, _, last = rig.follows(*[drawn(model, FAST, size=size) for size in SIZES], baseline=picture())
    assert compiled["attention"] and not first.unet.opaque
    assert first.recordings <= 2 and not last.recordings  # There is one for each member of the Enum.


@pytest.mark.parametrize("passes", ["object", "nonlocal"])
def test_a_trusted_function_with_state_is_a_graph_break(rig, passes):
    model = newer_model(passes)
    runs = rig.follows(*[drawn(model, FAST, size=size) for size in SIZES], baseline=drawn(newer_model("partial")))
    assert all(run.unet.opaque == {"attend"} for run in runs)


def test_another_packs_function_runs_once_a_call_on_stocks_values(rig):
    workflows = [drawn(newer_model(), FAST, partial(with_option, name="attend", gain=gain)) for gain in (2.0, 3.0)]
    first, second = rig.follows(*workflows, baseline=drawn(newer_model()))
    assert set(first.calls) == {(int, "Choice")} and first.unet.opaque_packs == {"test_newer_comfyui.py"}
    assert not second.recordings


@pytest.mark.parametrize("passes", ["closure", "segments", "partial", "object"])
def test_an_override_reaches_the_attention_inside_a_passed_function(rig, passes):
    model = newer_model(passes)
    plain = drawn(model, FAST)
    _, patched, last = rig.follows(plain, drawn(model, FAST, OVERRIDDEN), plain, in_graphs=False)
    assert set(patched.calls) == {int} and not last.unet.reasons
    # The segments' keys overlap, and an override may write to them.
    assert ("views that share memory" in patched.unet.line()) == (passes == "segments") == bool(patched.unet.reasons)


def test_a_replaced_module_is_handed_the_real_function_and_its_settings_are_guarded(rig):
    workflows = [drawn(newer_model(), partial(with_replaced_attention, gain=gain), FAST) for gain in (1.0, 2.0)]
    first, _ = rig.follows(*workflows, baseline=drawn(newer_model()))
    assert set(first.calls) == {(True, True)} and first.unet.opaque == {"Attention"}


def test_the_checkpoints_attention_is_an_operation_and_yields_to_an_override(rig):
    workflows = [drawn(newer_model(taus=taus), FAST) for taus in ("3 1 6", "6")]
    overridden = drawn(newer_model(taus="6"), FAST, OVERRIDDEN)
    first, *_ = rig.follows(*workflows, overridden, baseline=drawn(newer_model()))
    assert first.unet.converted == {"attention_comfy_kitchen_sharp"} and not first.unet.opaque


def test_kitchens_functions_are_operations_that_are_warmed_up(rig, compiled, monkeypatch):
    bound = []
    monkeypatch.setattr(
        called_layers.CalledLayersExecutable,
        "bind",
        lambda *args: bound.append(1) or called_layers.CalledLayersBoundGraph(*args),
    )
    model = newer_model(fused=True)
    first, _, last = rig.follows(*[drawn(model, FAST, size=size) for size in SIZES], baseline=drawn(newer_model()))
    assert compiled["fp16_linear"] == 2 * compiled["norm_into"] > 0 and bound
    assert not (first.unet.called or last.recordings)


def test_a_block_may_itself_pass_a_quantised_layer_and_a_norm_to_linear_input_act(rig, compiled, monkeypatch):
    monkeypatch.setattr(layers, "is_quantized", lambda layer: isinstance(layer, core().Linear))
    model = newer_model(fused=True)
    first, _, last = rig.follows(*[drawn(model, FAST, size=size) for size in SIZES], baseline=drawn(newer_model()))
    assert {"up", "down", "norm2"} <= set(first.unet.called["blocks.0"]) and not last.recordings
    assert compiled["attention"] and not compiled["fp16_linear"]


@custom_node
def with_hooked_layer(model):
    def forward(self, x):
        raise AssertionError("linear_input_act goes round it")

    clone, network = with_own_network(model)
    network.blocks[1].up.forward = partial(forward, network.blocks[1].up)
    return clone


def test_linear_input_act_on_another_packs_layer_is_a_graph_break(rig):
    (run,) = rig.follows(drawn(newer_model(fused=True), with_hooked_layer, FAST), baseline=drawn(newer_model()))
    assert run.unet.called == {"blocks.1": ["up"]}
