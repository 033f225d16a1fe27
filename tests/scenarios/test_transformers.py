"""Flux and the other diffusion transformers, through the stock loader."""

import functools
import inspect
import random
from unittest.mock import patch as replaced

import pytest
import torch

from onediff_comfy.engines.cuda import fused
from onediff_comfy.host import pace
from onediff_comfy.runner.errors import Interrupted
from onediff_comfy.runner.locate import PACK
from onediff_comfy.runner.result import is_link
from onediff_comfy.runner.standins.transformers import TRANSFORMERS
from support.adapters import draw
from support.rig import CALLS, distance, tolerance, unet_dtype, vae_dtype
from support.shares import of_its_blocks
from support.third_party import note, resident
from support.transformers import IN_FP32, drawn_by, lora, prompt_for, transformer
from support.workflows import FAST, control, custom_node, node, patch

ON_GPU = torch.cuda.is_available()
every_family = pytest.mark.parametrize("family", TRANSFORMERS)


@every_family
def test_a_new_prompt_lora_size_or_batch_records_nothing(rig, family):
    first, *later = rig.follows(
        drawn_by(family, IN_FP32, FAST),
        drawn_by(family, IN_FP32, FAST, words="a boat at sea"),
        drawn_by(family, IN_FP32, FAST, lora(family)),
        drawn_by(family, IN_FP32, lora(family, -2.0), FAST, size=(96, 64)),
        drawn_by(family, IN_FP32, FAST, size=(80, 112), batch=2),
    )
    assert 0 < first.recordings <= 3 and [run.recordings for run in later] == [0] * 4
    assert of_its_blocks(first.unet).work_in_graphs == 1 > first.unet.work_in_graphs > 0.85


@every_family
def test_every_modulated_norm_is_fused(rig, compiled, family):
    workflow = drawn_by(family, FAST)
    first, again = rig.follows(workflow, dtype=torch.bfloat16 if ON_GPU else None)[0], rig.ours(workflow)
    assert torch.equal(first.value, again.value)
    assert compiled["modulate"] and compiled["linear"] and compiled["attention"]
    assert not (compiled["layer_norm"] or compiled["call_layer"] or compiled["clone"] or compiled["repeat"])
    assert not compiled["chosen_attention"] and (family != "sd3" or not compiled["rms_norm"])
    if family in ("flux", "flux2", "chroma", "qwen_image"):
        assert compiled["join_heads"] and not (compiled["rms_norm"] or compiled["cat"] or compiled["addcmul"])
    assert bool(compiled["activate"]) == (family in ("flux", "flux2", "chroma", "z_image"))


@pytest.mark.parametrize("family", ["flux", "z_image", "qwen_image", "cosmos", "sd3"])
def test_the_kernels_give_stocks_picture(rig, with_kernels, family):
    (run,) = rig.follows(drawn_by(family, FAST, size=(32, 32), steps=1, cfg=1.0))
    assert not run.unet.notes


@pytest.mark.oneflow
def test_oneflow_leaves_a_transformer_to_stock_and_says_so(rig):
    workflow = drawn_by("flux", patch("ModelSpeedup", engine="oneflow"))
    run = rig.ours(workflow)
    assert run.unet.engine == "stock" and "the oneflow engine runs only Stable Diffusion" in run.unet.line()
    assert torch.equal(run.value, rig.stock(workflow).value)


@pytest.mark.gpu
def test_auto_takes_a_transformer(rig):
    rig.follows(drawn_by("flux", patch("ModelSpeedup", engine="auto")))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("family", ["flux", "z_image", "qwen_image", "cosmos", "sd3"])
def test_half_precision_is_about_as_far_from_fp32_as_stocks(rig, compiled, family, dtype):
    half, exact = (
        patch("ModelComputeDtype", dtype=name) for name in ("bf16" if dtype == torch.bfloat16 else "fp16", "fp32")
    )
    workflow, reference = drawn_by(family, FAST, half), rig.stock(drawn_by(family, exact)).value
    (run,) = rig.follows(workflow, dtype=dtype)
    assert 0 < distance(run.value, reference) < 1.5 * distance(rig.stock(workflow).value, reference)
    assert compiled["modulate"]


@pytest.mark.parametrize("family", ["flux", "qwen_image"])
def test_fp8_weights_with_a_lora(rig, family):
    model = transformer(family, "fp8_e4m3fn")
    workflows = [drawn_by(family, IN_FP32, FAST, *chain, model=model) for chain in ([], [lora(family)])]
    rig.follows(*workflows, baseline=drawn_by(family, IN_FP32))


@pytest.mark.parametrize("form", ["fp8", "int8"])
@pytest.mark.parametrize("family", ["flux", "qwen_image"])
def test_comfyuis_quantised_gemms_are_not_replaced(rig, family, form):
    if rig.comfyui.version == "0.3.75":
        pytest.skip("needs comfy-kitchen")
    model = transformer(f"{family}_{form}")
    workflows = [drawn_by(family, FAST, *chain, model=model) for chain in ([], [lora(family)])]
    # The activations are quantised too, so a difference in rounding grows to that of half precision.
    _, run = rig.follows(*workflows, dtype=torch.bfloat16 if ON_GPU else torch.float16)
    assert run.recordings == 0


@pytest.mark.parametrize("family", ["flux", "qwen_image"])
def test_reference_latents(rig, family):
    workflows = [drawn_by(family, FAST, positive=prompt_for(family, reference=size)) for size in (6, 10)]
    _, other = rig.follows(*workflows, baseline=drawn_by(family))
    assert other.recordings == 0
    if family == "qwen_image" and rig.comfyui.version != "0.3.75":
        timeless = prompt_for(family, reference=10, method="index_timestep_zero")
        rig.follows(drawn_by(family, FAST, positive=timeless), baseline=workflows[1])


def test_a_masked_prompt(rig):
    masked = drawn_by("qwen_image", FAST, positive=prompt_for("qwen_image", masked=4))
    ignores_masks = rig.comfyui.version == "0.3.75"
    (run,) = rig.follows(masked, baseline=None if ignores_masks else drawn_by("qwen_image"), in_graphs=ignores_masks)
    assert run.unet.replays


@custom_node
def residuals(width):
    from comfy.controlnet import ControlBase

    class Residuals(ControlBase):
        def get_control(self, x, *_):
            made = [30 * draw(name, 1, 16, width).to(x.device) for name in "abcd"]
            return self.control_merge({"input": made[:2], "output": made[2:]}, None, None)

        def copy(self):
            other = Residuals()
            self.copy_to(other)
            return other

    return Residuals()


@pytest.mark.parametrize(("family", "width"), [("flux", 64), ("qwen_image", 64), ("sd3", 128)])
def test_controlnet_residuals(rig, family, width):
    rig.follows(drawn_by(family, FAST, controls=[control(residuals(width))]), baseline=drawn_by(family))


@custom_node
def with_replaced_block(model):
    """Imitates First Block Cache, which compares a block's result with its input. Flux's blocks overwrite the input."""

    def replacement(given, extra):
        before = given["img"].clone()
        made = extra["original_block"](given)
        note("block", given["transformer_options"], made["img"])
        CALLS.append(made["img"] is given["img"])
        return made | {"img": made["img"] + 2 * (given["img"] - before) + before.flip(1)}

    clone = model.clone()
    clone.set_model_patch_replace(replacement, "dit", "double_block", 1)
    return clone


@pytest.mark.parametrize("family", ["flux", "qwen_image", "sd3"])
def test_a_replaced_block_still_replays_and_writes_what_stocks_does(rig, family):
    # SD3 calls a replaced block through torch's checkpointing, which is left to stock.
    workflow = drawn_by(family, FAST, with_replaced_block)
    (run,) = rig.follows(workflow, baseline=drawn_by(family), in_graphs=family != "sd3")
    assert run.calls.count(family == "flux") == 2


def test_skip_layer_guidance(rig):
    skipped = patch("SkipLayerGuidanceDiT", double_layers="0", single_layers="1", start_percent=0.0, end_percent=1.0)
    rig.follows(drawn_by("flux", skipped, FAST), baseline=drawn_by("flux"))


def _counted(function, amount):
    def changed(*args, **kwargs):
        CALLS.append("meddled")
        return function(*args, **kwargs) * amount

    return changed


def _product(root):
    return root.single_blocks[1].linear2


def _hooked_product(root, options):
    return _product(root).register_forward_hook(_counted(lambda module, args, result: result, -1))


def _replaced_product(root, options):
    return replaced.object(_product(root), "forward", _counted(_product(root).forward, -1))


def _weight_function(root, options):
    return replaced.object(_product(root), "weight_function", [_counted(lambda weight: weight, -1)])


def _class_of_products(root, options):
    return replaced.object(type(_product(root)), "forward", _counted(type(_product(root)).forward, 1.2))


def _function_of_products(root, options):
    return replaced.object(torch.nn.functional, "linear", _counted(torch.nn.functional.linear, 1.2))


def _attribute(root, options):
    return replaced.object(root.single_blocks[1].pre_norm, "eps", 30.0)


def _attention(root, options):
    from comfy.ldm.flux import layers

    attention = layers.attention
    return replaced.object(layers, "attention", lambda q, k, v, **rest: CALLS.append(1) or attention(k, q, v, **rest))


def _wrapped_attention(root, options):
    from comfy.ldm.flux import math
    from comfy.ldm.modules.attention import attention_pytorch, wrap_attn

    changed = functools.wraps(attention_pytorch)(_counted(attention_pytorch, -2))
    return replaced.object(math, "optimized_attention", wrap_attn(changed))


def _override(root, options):
    override = _counted(lambda function, *args, **kwargs: function(*args, **kwargs), -2)
    return replaced.dict(options, optimized_attention_override=override)


def _forward_of_the_model(root, options):
    """Replaces the model's forward, as TeaCache does."""
    return replaced.object(root, "forward_orig", _counted(root.forward_orig, 0.5))


MEDDLING = {
    change.__name__: (change, blocks)
    for change, blocks in [
        (_hooked_product, 4),
        (_replaced_product, 4),
        (_weight_function, 4),
        (_class_of_products, 4),
        (_function_of_products, 0),
        (_attribute, 4),
        (_attention, 0),
        (_wrapped_attention, 4),
        (_override, 4),
        (_forward_of_the_model, 4),
    ]
}


@custom_node
def meddled_with(model, change, first_step):
    def apply_model(executor, *args, **kwargs):
        options = args[-1]
        if options["sigmas"][0] > options["sample_sigmas"][first_step]:
            return executor(*args, **kwargs)
        with MEDDLING[change][0](executor.class_obj.diffusion_model, options):
            return executor(*args, **kwargs)

    clone = model.clone()
    clone.add_wrapper("apply_model", apply_model)
    return clone


@pytest.mark.parametrize("change", MEDDLING)
def test_meddling_takes_effect_runs_once_a_call_and_ends(rig, change):
    always, later = (functools.partial(meddled_with, change=change, first_step=step) for step in (0, 1))
    chains = [always, FAST], [FAST], [FAST, later], [FAST]
    *changed, after = rig.follows(*(drawn_by("flux", resident, *chain) for chain in chains), in_graphs=False)
    assert changed[0].unet.in_graphs == changed[2].unet.in_graphs == MEDDLING[change][1]
    after.assert_all_in_graphs(rig.engine)


@custom_node
def with_attention_patch(model):
    def negated(attended, options):
        note("attention", options, attended)
        return -attended

    clone = model.clone()
    clone.set_model_attn1_output_patch(negated)
    return clone


def test_a_patch_that_no_block_calls_costs_nothing(rig):
    (run,) = rig.follows(drawn_by("z_image", FAST, with_attention_patch))
    assert not (run.calls or run.unet.opaque)


def test_a_patch_inside_the_blocks_is_a_graph_break(rig):
    from comfy.ldm.flux.layers import DoubleStreamBlock

    if "attn1_output_patch" not in inspect.getsource(DoubleStreamBlock):
        pytest.skip(f"Flux's blocks call no patch in ComfyUI {rig.comfyui.version}")
    patched = [drawn_by("flux", IN_FP32, FAST, with_attention_patch, size=size) for size in ((64, 64), (96, 64))]
    first, other = rig.follows(*patched, baseline=drawn_by("flux", IN_FP32))
    assert first.calls and first.unet.opaque == {"negated"} and not other.recordings


@custom_node
def with_values_edited_in_place(model):
    def negate(q, k, v, extra_options, **rest):
        note("values", extra_options, v.neg_())
        return {}

    clone = model.clone()
    clone.set_model_attn1_patch(negate)
    return clone


def test_a_patch_that_edits_in_place_and_returns_nothing_takes_effect_from_the_first_call(rig):
    rig.require("FluxKVCache")  # This node and the slot were added together.
    workflow = drawn_by("flux", IN_FP32, FAST, with_values_edited_in_place)
    (run,) = rig.follows(workflow, baseline=drawn_by("flux", IN_FP32), in_graphs=False)
    assert run.calls and run.unet.replays, run.unet.line()


def test_a_patch_in_every_block_is_left_to_stock_when_cpu_bound(rig, monkeypatch):
    rig.require("FluxKVCache")  # This node and the slot were added together.
    monkeypatch.setattr(pace, "effective_sms", lambda device: 1)
    monkeypatch.setattr(pace, "_PATCHED_BLOCK_FLOPS", 2e7)
    patched = [drawn_by("flux", IN_FP32, FAST, with_values_edited_in_place, size=(side, side)) for side in (64, 256)]
    small, large = rig.follows(*patched, baseline=drawn_by("flux", IN_FP32), in_graphs=False)
    assert "would only wait for the CPU" in small.unet.line() and not small.unet.replays
    assert large.unet.replays and large.unet.opaque and not large.unet.reasons
    (plain,) = rig.follows(drawn_by("flux", IN_FP32, FAST, size=(64, 64)), baseline=patched[0])
    assert plain.unet.replays


def test_nag_on_flux_is_a_graph_break(rig):
    rig.require("NAGuidance")
    nag = drawn_by("flux2", IN_FP32, FAST, patch("NAGuidance"), cfg=1.0)
    (run,) = rig.follows(nag, baseline=drawn_by("flux2", IN_FP32, cfg=1.0))
    assert run.unet.opaque


def test_fluxs_kv_cache_is_a_graph_break(rig):
    rig.require("FluxKVCache")
    rest = {"positive": prompt_for("flux2", reference=4), "cfg": 1.0, "steps": 3}
    cached = [
        drawn_by("flux2", IN_FP32, FAST, patch("FluxKVCache"), size=size, **rest) for size in ((64, 64), (96, 64))
    ]
    first, other = rig.follows(*cached, baseline=drawn_by("flux2", IN_FP32, **rest))
    assert first.unet.opaque == {"KV_Attn_Input"} and not other.recordings


@pytest.mark.parametrize("family", ["flux2", "z_image"])
def test_a_reference_whose_tokens_are_modulated_separately(rig, family):
    """The blocks write into slices."""
    if rig.comfyui.version == "0.3.75":
        pytest.skip("it has no such references")
    reference = prompt_for(family, reference=4, method="index_timestep_zero")
    rig.follows(
        drawn_by(family, IN_FP32, FAST, positive=reference, cfg=1.0), baseline=drawn_by(family, IN_FP32, cfg=1.0)
    )


@pytest.mark.parametrize("calls", [2, 20], ids=["in a check", "in a replay"])
def test_a_cancel_that_a_gemm_raises_ends_the_run_and_costs_nothing(rig, engine_in_use, monkeypatch, calls):
    import comfy.model_management as manager

    left = iter(range(calls, -1000, -1))

    def modulate(*args, **kwargs):
        if next(left) == 0:
            manager.interrupt_current_processing()
        return fused.modulate(*args, **kwargs)

    monkeypatch.setattr(engine_in_use, "kernels", lambda: {fused.modulate: modulate})
    with pytest.raises(Interrupted):
        rig.ours(drawn_by("flux", FAST, steps=3))
    rig.follows(drawn_by("flux", FAST))


@pytest.mark.parametrize("family", [family for family in TRANSFORMERS if family != "chroma"])
def test_random_queues(rig, family):
    draws = random.Random(family)
    for _ in range(6):
        chain = [FAST, *(lora(family, draws.choice([1.0, -2.0])) for _ in range(draws.randrange(2)))]
        if family == "flux" and draws.random() < 0.5:
            chain.append(functools.partial(meddled_with, change=draws.choice(list(MEDDLING)), first_step=1))
        draws.shuffle(chain)
        unit = 16 if family == "cosmos" else 8  # In 0.3.75, Cosmos rejects odd latent sizes.
        size, words = [unit * draws.randrange(2, 11) for _ in range(2)], "a house at sea"[: draws.randrange(1, 15)]
        settings = {"size": size, "words": words, "batch": draws.randrange(1, 4), "cfg": draws.choice([1.0, 3.0])}
        workflow = drawn_by(family, resident, IN_FP32, *chain, **settings)
        stock, ours = rig.stock(workflow), rig.ours(workflow)
        assert distance(ours.value, stock.value) <= tolerance(unet_dtype()), settings
        assert ours.calls == stock.calls and ours.unet.replays
        assert stock.calls or not ours.unet.fallbacks, settings


@custom_node
def flux_vae():
    """Builds Flux's VAE, which Z-Image also uses: 16 latent channels, and no convolution before the decoder."""
    from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
    from comfy.sd import VAE

    shape = {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "resolution": 256}
    weights = {}
    for part, kind in (("encoder", Encoder), ("decoder", Decoder)):
        for name, empty in kind(**shape, in_channels=3, out_ch=3, z_channels=16).state_dict().items():
            noise = torch.randn(empty.shape, generator=torch.Generator().manual_seed(len(weights)))
            weights[f"{part}.{name}"] = noise * empty[0].numel() ** -0.5 if empty.ndim > 1 else 1 + 0.1 * noise
    return VAE(sd=weights)


def test_the_shipped_workflow(rig):
    prompt = rig.comfyui.prompt(PACK / "workflows/z_image_turbo.json")
    stand_ins = {"UNETLoader": transformer("z_image"), "CLIPTextEncode": prompt_for("z_image"), "VAELoader": flux_vae()}
    small = {"width": 32, "height": 32, "engine": rig.engine}

    def wired(node_id, slot=0):
        kind, inputs = prompt[node_id]["class_type"], prompt[node_id]["inputs"]
        if kind in stand_ins:
            return stand_ins[kind]
        given = {name: wired(*value) if is_link(value) else small.get(name, value) for name, value in inputs.items()}
        return getattr(node, kind)(**given)

    (saved,) = (each["inputs"]["images"] for each in prompt.values() if each["class_type"] == "SaveImage")
    (run,) = rig.follows(wired(*saved), dtype=vae_dtype())
    assert run.sped_up == {"UNet", "VAE"} and run.value.std() > 0.01
