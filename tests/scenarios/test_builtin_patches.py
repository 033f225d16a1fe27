"""Every built-in ComfyUI node that patches a UNet or its sampling."""

import pytest
import torch

from support.adapters import weights_for
from support.third_party import foreign
from support.workflows import FAST, checkpoint, control, custom_node, image, model_of, node, patch, picture, text

PLAIN = picture(FAST)

OUTSIDE_THE_UNET = {
    "RescaleCFG": {"multiplier": 1.0},
    "RenormCFG": {"renorm_cfg": 0.5},
    "PerpNeg": {"empty_conditioning": text("")},
    "APG": {"eta": 0.0, "norm_threshold": 1.0, "momentum": 0.5},
    "TCFG": {},
    "FreSca": {"scale_low": 3.0, "scale_high": 2.0, "freq_cutoff": 2},
    "LatentApplyOperationCFG": {"operation": node.LatentOperationTonemapReinhard(multiplier=0.1)},
    "CFGZeroStar": {},
    "CFGNorm": {"strength": 0.7},
    "CFGOverride": {"cfg": 1.0, "start_percent": 0.5},
    "Mahiro": {},
    "Epsilon Scaling": {"scaling_factor": 1.3},
    "TemporalScoreRescaling": {"tsr_k": 0.3},
    "ModelSamplingDiscrete": {"sampling": "v_prediction"},
    "SkipLayerGuidanceDiT": {"start_percent": 0.0, "end_percent": 1.0, "rescaling_scale": 1.0},
}


@pytest.mark.parametrize("class_type", OUTSIDE_THE_UNET)
def test_a_patch_outside_the_unet(rig, class_type):
    rig.require(class_type)
    rig.follows(picture(FAST, patch(class_type, **OUTSIDE_THE_UNET[class_type])), baseline=PLAIN)


def test_a_schedule_with_other_sigmas(rig, own_schedule):
    rig.stock(PLAIN)
    rig.comfyui.free_memory()
    rig.follows(picture(FAST, patch("ModelSamplingContinuousEDM", sampling="edm")), baseline=PLAIN)


def test_the_simple_skip_layer_guidance_changes_nothing_in_a_unet(rig):
    rig.follows(picture(FAST, patch("SkipLayerGuidanceDiTSimple")))


def test_a_cfg_plus_plus_sampler(rig):
    rig.follows(picture(FAST, sampler_name="euler_cfg_pp"), baseline=PLAIN)


@pytest.mark.parametrize("sampler", ["euler_ancestral", "dpmpp_2m_sde"])
def test_samplers_that_draw_noise_draw_the_same_noise(rig, sampler):
    rig.follows(picture(FAST, sampler_name=sampler), baseline=PLAIN)


@pytest.mark.parametrize(
    "class_type, inputs",
    [
        ("DualCFGGuider", {"cond1": text("a house"), "cond2": text("a boat"), "cfg_conds": 1, "cfg_cond2_negative": 3}),
        ("PerpNegGuider", {"positive": text("a house"), "empty_conditioning": text(""), "cfg": 3}),
    ],
)
def test_a_guider_with_three_conds(rig, class_type, inputs):
    model = model_of(FAST)
    workflow = node.SamplerCustomAdvanced(
        noise=node.RandomNoise(noise_seed=1),
        guider=patch(class_type, negative=text("fog"), **inputs)(model),
        sampler=node.KSamplerSelect(sampler_name="euler"),
        sigmas=node.BasicScheduler(model=model, scheduler="simple", steps=3, denoise=0.6),
        latent_image=node.EmptyLatentImage(width=128, height=128),
    )
    rig.follows(workflow, baseline=PLAIN)


def test_differential_diffusion(rig):
    mask = node.FeatherMask(mask=node.SolidMask(width=128, height=128), left=128)
    latent = node.SetLatentNoiseMask(samples=node.EmptyLatentImage(width=128, height=128), mask=mask)
    rig.follows(picture(FAST, patch("DifferentialDiffusion"), latent=latent), baseline=picture(latent=latent))


def test_context_windows(rig):
    windows = patch("ContextWindowsManual", context_length=2, context_overlap=1, dim=0)
    (run,) = rig.follows(picture(FAST, windows, batch=4))
    assert run.unet.replays == 9 * run.unet.blocks


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.every_engine
def test_pag_is_converted_and_alternates_with_no_build(rig, order):
    def workflow(scale):
        pag = patch("PerturbedAttentionGuidance", scale=scale)
        return picture(*((pag, FAST) if order == "before" else (FAST, pag)))

    first, second = rig.follows(workflow(3.0), workflow(8.0), baseline=PLAIN)
    assert first.unet.converted == {"PAG"} and not first.unet.opaque
    assert second.recordings == 0


@pytest.mark.parametrize("class_type", ["FreeU", "FreeU_V2"])
@pytest.mark.every_engine
def test_freeu_follows_its_parameters(rig, class_type):
    _, *later = rig.follows(PLAIN, picture(FAST, patch(class_type, b1=1.5)), picture(patch(class_type, b1=3.0), FAST))
    assert [run.recordings for run in later] == [0, 0]
    for run in later if rig.engine == "cuda" else ():
        assert run.unet.joined == 2 and run.unet.converted == {"FreeU"} and not run.unet.opaque


def test_any_other_patch_between_the_blocks_disables_the_full_graph_with_a_note(rig):
    (run,) = rig.follows(picture(FAST, foreign("views_between_blocks")), baseline=PLAIN)
    assert not run.unet.joined and "one by one because on_the_way_up runs between them" in run.unet.line()


@pytest.mark.parametrize("after_skip", [True, False])
def test_deep_shrink_changes_shapes_in_mid_run(rig, after_skip):
    def workflow(end, **rest):
        shrink = patch("PatchModelAddDownscale", block_number=2, end_percent=end, downscale_after_skip=after_skip)
        return picture(FAST, shrink, **rest)

    # The ControlNet's residuals do not fit the shrunken levels, and stock skips those.
    _, second, _ = rig.follows(workflow(0.5), workflow(0.7), workflow(0.7, controls=[control()]), baseline=PLAIN)
    assert second.recordings == 0


def test_hypertile_draws_the_same_random_tiles(rig):
    tiles = patch("HyperTile", tile_size=32, swap_size=3, max_depth=1)
    rest = {"size": (256, 256), "steps": 2}
    runs = rig.follows(
        picture(FAST, tiles, **rest), picture(FAST, tiles, seed=2, **rest), baseline=picture(**rest), in_graphs=False
    )
    for run in runs:
        assert "hypertile_in" in run.unet.opaque and not run.unet.fallbacks


@pytest.mark.every_engine
def test_token_merging(rig):
    tome = patch("TomePatchModel", ratio=0.5)
    (run,) = rig.follows(picture(FAST, tome, family="sd15"), baseline=picture(family="sd15"), thresholds=True)
    assert run.unet.opaque == {"tomesd_m", "tomesd_u"}


def test_a_hypernetwork_follows_its_strength(rig):
    def hypernetwork(strength):
        return patch("HypernetworkLoader", hypernetwork_name="style.pt", strength=strength)

    first, second = rig.follows(picture(FAST, hypernetwork(1.0)), picture(hypernetwork(-1.0), FAST), baseline=PLAIN)
    assert first.unet.opaque == {"hypernetwork_patch"} and second.recordings == 0


def test_gligen_follows_its_box(rig):
    def workflow(words, x):
        boxed = node.GLIGENTextBoxApply(
            conditioning_to=text("a house"),
            clip=checkpoint()[1],
            gligen_textbox_model=node.GLIGENLoader(gligen_name="boxes.safetensors"),
            text=words,
            x=x,
        )
        return picture(FAST, positive=boxed)

    first, second = rig.follows(workflow("a door", 0), workflow("the moon at night", 64), baseline=PLAIN)
    assert first.unet.opaque and second.recordings == 0


def test_nag_writes_in_place(rig):
    rig.require("NAGuidance")
    first, second = rig.follows(
        picture(FAST, patch("NAGuidance", nag_alpha=1.0)),
        picture(FAST, patch("NAGuidance", nag_alpha=1.0, nag_scale=0.0)),
        baseline=PLAIN,
    )
    assert first.unet.opaque and second.recordings == 0


def test_a_chosen_attention_backend_stays_inside_the_graph(rig):
    rig.require("ModelAttentionBackend")
    (run,) = rig.follows(picture(FAST, patch("ModelAttentionBackend")))
    assert run.unet.converted == {"optimized_attention_override"} and not run.unet.opaque


@pytest.mark.parametrize("class_type", ["EasyCache", "LazyCache"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_a_step_cache_skips_the_same_calls_and_resets_for_each_sampler(rig, class_type, order):
    cache = patch(class_type, reuse_threshold=3.0, start_percent=0.0, end_percent=1.0)

    def workflow(*chain):
        larger = node.LatentUpscale(samples=picture(*chain, steps=5), width=104, height=152)
        return picture(*chain, steps=5, latent=larger)

    (run,) = rig.follows(workflow(*((cache, FAST) if order == "before" else (FAST, cache))), baseline=workflow())
    assert [report.replays < 5 * report.blocks for report in run.reports] == [True, True]


@custom_node
def narrow_supir():
    """Builds SUPIR's real modules at the tiny UNet's widths."""
    import comfy.model_management as manager
    import comfy.model_patcher
    import comfy.ops
    from comfy.ldm.supir.supir_modules import GLVControl, ZeroCrossAttn, ZeroSFT

    def build():
        layers, supir = {"operations": comfy.ops.manual_cast}, torch.nn.Module()
        sizes = {"transformer_depth": (0, 1, 1), "context_dim": 64, "adm_in_channels": 1568}
        supir.control_model = GLVControl(4, 32, 1, num_head_channels=16, **sizes, **layers)
        way_up = [(128, 0), (128, 128), (64, 128), [64, 128], (64, 128), (32, 64), [32, 64], (32, 64), (32, 32)]
        supir.project_modules = torch.nn.ModuleList(
            ZeroCrossAttn(*widths, **layers) if isinstance(widths, list) else ZeroSFT(widths[0], *widths, **layers)
            for widths in reversed(way_up)
        )
        return supir

    supir = build()
    supir.load_state_dict(weights_for(build))
    return comfy.model_patcher.ModelPatcher(supir, manager.get_torch_device(), manager.unet_offload_device())


def test_supir_drops_skip_tensors_and_handles_layers(rig):
    rig.require("SUPIRApply")
    supir = patch("SUPIRApply", model_patch=narrow_supir(), vae=checkpoint()[2], image=image(), restore_cfg=0.0)
    rig.follows(picture(FAST, supir), baseline=PLAIN)


@custom_node
def torch_compiled(model):
    """Imitates TorchCompileModel, with the backend that needs no compiler."""
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    clone = model.clone(disable_dynamic=True) if hasattr(model, "is_dynamic") else model.clone()
    set_torch_compile_wrapper(clone, backend="eager", keys=["diffusion_model.out"])
    return clone


def test_torch_compile_is_a_fallback(rig):
    (run,) = rig.follows(picture(FAST, torch_compiled), in_graphs=False)
    assert run.unet.replays == 0 and "TorchCompileModel" in run.statuses[0]
