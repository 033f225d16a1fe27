"""Every change to the weights reaches the next call, and every copy that an engine keeps of them."""

import inspect
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from onediff_comfy.deploy.cycle import cache
from onediff_comfy.host.models import sd_unet
from support.rig import unet_dtype
from support.third_party import during_runs, resident
from support.workflows import FAST, checkpoint, control, custom_node, lora, node, patch, picture, text

PLAIN = picture(FAST)


@pytest.mark.parametrize("name", ["a", "conv"])
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.every_engine
def test_a_lora_is_added_and_removed_with_no_build(rig, name, order):
    chain = (lora(name), FAST) if order == "before" else (FAST, lora(name))
    _, *later = rig.follows(PLAIN, picture(*chain), PLAIN)
    assert [run.recordings for run in later] == [0, 0]


def test_loras_are_swapped_stacked_and_weakened_under_a_controlnet(rig):
    chains = [
        (lora("a"), FAST),
        (lora("b"), FAST),
        (lora("b"), FAST, lora("conv")),
        (lora("b", 0.3), FAST, lora("conv")),
        (FAST,),
    ]
    _, *later = rig.follows(*(picture(*chain, controls=[control()]) for chain in chains))
    assert not any(run.recordings for run in later)


def test_two_samplers_in_one_queue_each_get_their_own_lora(rig):
    def workflow(first, second):
        return picture(FAST, lora(second), latent=picture(FAST, lora(first)))

    rig.follows(workflow("a", "b"), workflow("b", "a"))


def hooked(words, hooks):
    return node.ConditioningSetProperties(cond_NEW=text(words), hooks=hooks)


def hook_lora(name):
    return node.CreateHookLoraModelOnly(lora_name=f"{name}.safetensors")


@pytest.mark.every_engine
def test_hook_loras_differ_between_cond_and_uncond(rig):
    rig.follows(
        PLAIN,
        picture(FAST, positive=hooked("a house", hook_lora("a"))),
        picture(FAST, positive=hooked("a house", hook_lora("a")), negative=hooked("fog", hook_lora("conv"))),
        picture(FAST, positive=hooked("a house", hook_lora("conv")), negative=hooked("fog", hook_lora("a"))),
        PLAIN,
    )


def test_a_hook_keyframe_changes_the_weights_in_mid_run(rig):
    def workflow(later_strength):
        first = node.CreateHookKeyframe(strength_mult=1.0)
        frames = node.CreateHookKeyframe(strength_mult=later_strength, start_percent=0.5, prev_hook_kf=first)
        hooks = node.SetHookKeyframes(hooks=hook_lora("a"), hook_kf=frames)
        return picture(FAST, positive=hooked("a house", hooks), negative=hooked("fog", hooks))

    rig.follows(workflow(1.0), workflow(-1.0))


def test_a_model_as_a_hook(rig):
    hooks = node.CreateHookModelAsLoraModelOnly(ckpt_name="tiny_sdxl_b.safetensors", strength_model=0.5)
    rig.follows(picture(FAST, positive=hooked("a house", hooks)), PLAIN, baseline=PLAIN)


def merge(ratio):
    return lambda model: node.ModelMergeSimple(model1=model, model2=checkpoint("sdxl_b"), ratio=ratio)


def test_merges_on_either_side(rig):
    rig.follows(PLAIN, picture(merge(0.5), FAST), picture(FAST, merge(0.2)), PLAIN)


def test_a_sped_up_model_can_be_merged_into_another(rig):
    merged = node.ModelMergeSimple(model1=checkpoint("sdxl_b"), model2=lora("a")(FAST(checkpoint())), ratio=0.5)
    rig.follows(PLAIN, picture(FAST, model=merged), PLAIN)


@pytest.mark.parametrize("class_type", ["UNetSelfAttentionMultiply", "UNetCrossAttentionMultiply"])
def test_attention_multipliers_reach_fused_projections(rig, class_type):
    changes = [[], [patch(class_type, q=0.5, k=0.2)], [patch(class_type, v=0.1)]]
    rig.follows(*(picture(resident, FAST, *change) for change in changes))  # Under dynamic VRAM these nodes crash.


def test_a_second_checkpoint_shares_what_was_built(rig):
    rig.comfyui.free_memory()  # Reload both, without attributes that earlier tests left on their layers.
    _, *later = rig.follows(PLAIN, picture(FAST, model=checkpoint("sdxl_b")), PLAIN)
    assert [run.recordings for run in later] == [0, 0]


def test_a_controlnet_shares_the_unets_recordings_although_its_training_flag_is_on(rig):
    from comfy.ldm.modules import attention
    from comfy.ldm.modules.diffusionmodules import openaimodel

    assert not any(".training" in inspect.getsource(module) for module in (attention, openaimodel))
    layers = torch.nn.Dropout(0.0), torch.nn.Dropout(0.1), torch.nn.BatchNorm2d(8)
    assert list(map(sd_unet.controlnet().ignores_training, layers)) == [True, False, False]
    rig.comfyui.free_memory()
    cache.entries.clear()
    (alone,) = rig.follows(picture(controls=[control()]))
    cache.entries.clear()
    _, beside = rig.follows(PLAIN, picture(FAST, controls=[control()]))
    assert 0 < 2 * beside.recordings < alone.recordings


@pytest.mark.every_engine
def test_offload_and_reload(rig):
    import comfy.model_management

    workflow = picture(lora("conv"), FAST, controls=[control()])
    (first,) = rig.follows(workflow)
    comfy.model_management.unload_all_models()
    (second,) = rig.follows(workflow)
    assert second.recordings == 0 and torch.equal(second.value, first.value)


@custom_node
def rewritten_during_runs(model, factor):
    """Writes into the loaded weights behind ComfyUI's back."""

    @contextmanager
    def change(unet):
        weights = [weight.data for name, weight in unet.named_parameters() if name.endswith(("v.weight", "op.weight"))]
        saved = [weight.clone() for weight in weights]
        torch._foreach_mul_(weights, factor)
        try:
            yield
        finally:
            torch._foreach_copy_(weights, saved)

    return during_runs(model, change)


@pytest.mark.every_engine
def test_weights_written_in_place_between_runs(rig):
    def workflow(factor):
        return picture(resident, FAST, lambda model: rewritten_during_runs(model, factor))

    rig.follows(workflow(1), workflow(2), workflow(0.5), workflow(1))


def unet_file(weight_dtype="default"):
    return node.UNETLoader(unet_name="unet.safetensors", weight_dtype=weight_dtype)


@pytest.mark.parametrize("storage", ["fp8_e4m3fn", "fp8_e5m2"])
@pytest.mark.every_engine
def test_fp8_storage(rig, storage):
    model = resident(unet_file(storage))  # Dynamic VRAM rounds a LoRA into fp8 with other random numbers.
    rig.follows(picture(FAST, model=model), picture(FAST, lora("a"), model=model), baseline=PLAIN)


@pytest.mark.every_engine
def test_a_forced_compute_dtype(rig):
    name, dtype = ("bf16", torch.bfloat16) if unet_dtype() == torch.float32 else ("fp32", torch.float32)
    model = resident(unet_file())
    rig.follows(picture(FAST, model=model))
    forced = picture(FAST, patch("ModelComputeDtype", dtype=name), lora("a"), model=model)
    (run,) = rig.follows(forced, baseline=PLAIN, dtype=dtype, in_graphs=rig.engine != "oneflow")
    if rig.engine == "oneflow":
        assert "no kernel for this device and type" in run.unet.line()
    rig.follows(picture(FAST, model=model))


class Packed(torch.Tensor):
    """A tensor subclass whose stored values are not the weight, as with GGUF."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return function(args[0], args[1].as_subclass(torch.Tensor) * 3, *args[2:])
        return super().__torch_function__(function, types, args, kwargs)


@custom_node
def packed_during_runs(model):
    def change(unet):
        layer = unet.middle_block[1].transformer_blocks[0].attn1.to_v
        return mock.patch.dict(layer._parameters, weight=layer.weight.detach().as_subclass(Packed))

    return during_runs(model, change)


def test_a_layer_with_a_tensor_subclass_runs_as_python(rig):
    plain = picture(resident, FAST)
    _, run, after = rig.follows(plain, picture(resident, FAST, packed_during_runs), plain)
    assert run.unet.called == {"middle_block.1": ["transformer_blocks.0.attn1.to_v"]} and not after.unet.called
    assert run.unet.opaque == {"Linear"} and "sped up" not in run.unet.share()


@custom_node
def weight_function(model, factor):
    """Applies a change as low-VRAM mode applies a LoRA: on each call, leaving the module's weight unpatched."""
    clone = model.clone()
    clone.add_weight_wrapper("diffusion_model.middle_block.0.out_layers.3.weight", lambda weight: weight * factor)
    return clone


def test_a_weight_function_runs_on_every_call(rig):
    def workflow(factor):
        return picture(resident, FAST, lambda model: weight_function(model, factor), model=unet_file())

    for run in rig.follows(workflow(3), workflow(-3), baseline=PLAIN):
        assert run.unet.called == {"middle_block.0": ["out_layers.3"]} and not run.unet.joined


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_bypass_lora_is_not_skipped(rig, order):
    rig.require("LoraLoaderBypassModelOnly")
    bypass = patch("LoraLoaderBypassModelOnly", lora_name="a.safetensors")
    chain = (bypass, FAST) if order == "before" else (FAST, bypass)
    _, run, after = rig.follows(PLAIN, picture(*chain), PLAIN)
    assert run.unet.called and not (run.unet.joined or after.unet.called)
