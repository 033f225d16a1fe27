"""Models without a predefined `Family`, whose blocks are found from their structure."""

import sys
import types
from contextlib import contextmanager

import pytest
import torch

from onediff_comfy.host import pace
from support.adapters import draw
from support.rig import CALLS
from support.shares import of_its_blocks
from support.transformers import IN_FP32, drawn_by, prompt_for, transformer
from support.workflows import FAST, custom_node, image, node, patch
from zoo import DENOISERS, decoding, encoding
from zoo.compare import compare

SHARE = "WAN21_T2V WAN21_Vace WAN21_T2V:int8 LTXV LTXAV LTXAV:int8 MiniMaxH3 Krea2 AuraFlow HunyuanVideo"


@pytest.mark.parametrize("entry", [*SHARE.split(), "wan22_vae", "ltx_vae"])
def test_a_family_runs_in_graphs_at_two_sizes(rig, entry):
    import comfy.supported_models

    name, _, form = entry.partition(":")
    if (name in DENOISERS and not hasattr(comfy.supported_models, name)) or (form and rig.comfyui.version == "0.3.75"):
        pytest.skip(f"ComfyUI {rig.comfyui.version} has no {entry}")
    found = compare(rig.comfyui, name, form)
    assert found.is_right and found.blocks_matter and found.share > 0.95 and not found.reasons, found
    assert found.recordings[0] and (name not in DENOISERS or not found.recordings[1])


@pytest.mark.parametrize("name", ["hunyuan_video_vae", "taesd"])
def test_a_vae_that_is_only_partly_recorded_gives_stocks_picture_and_a_reason(rig, name):
    found = compare(rig.comfyui, name)
    assert found.is_right and (found.reasons or found.share > 0.9), found
    assert found.blocks_matter or not found.share, found


@pytest.mark.parametrize(("coding", "chunk"), [(decoding, 20_000), (decoding, 60_000), (encoding, 20_000)])
def test_ltxs_frames_reach_the_next_chunk(rig, compiled, monkeypatch, coding, chunk):
    from comfy.ldm.lightricks.vae import causal_video_autoencoder as ltx

    if not hasattr(ltx, "get_max_chunk_size"):
        pytest.skip(f"ComfyUI {rig.comfyui.version} decodes the video whole")
    monkeypatch.setattr(ltx, "get_max_chunk_size", lambda device: chunk)
    found = compare(rig.comfyui, "ltx_vae", coding=coding)
    assert found.is_right and found.blocks_matter and found.share == 1 and not found.reasons, found
    assert (
        compiled["norm_pixels"]
        and compiled["merge_axes"]
        and compiled["mirror_frames" if coding is decoding else "convolve_frames"]
    )


def upscaled(file, size):
    model = node.UpscaleModelSpeedup(upscale_model=node.UpscaleModelLoader(model_name=file))
    return node.ImageUpscaleWithModel(upscale_model=model, image=image(size))


def test_an_upscalers_narrow_last_tile_runs_as_stock_and_counts_by_its_size(rig, monkeypatch):
    monkeypatch.setattr(pace, "is_small", lambda x: x.shape[2] * x.shape[3] < 1000)
    (run,) = rig.follows(upscaled("tiny_upscaler_x4.safetensors", (520, 8)), in_graphs=False, dtype=torch.float32)
    (report,) = run.reports
    assert report.replays == 3 and not report.reasons and "too small to keep this GPU busy" in report.line()
    assert 0 < report.stock_calls < 0.1


def test_an_upscaler(rig, compiled, monkeypatch):
    monkeypatch.setattr(pace, "is_small", lambda x: False)
    files = "tiny_upscaler_x4.safetensors", "tiny_upscaler_x4_b.safetensors"
    workflows = upscaled(files[0], (32, 32)), upscaled(files[1], (32, 32)), upscaled(files[1], (40, 24))
    runs = rig.follows(*workflows, in_graphs=False, dtype=torch.float32)
    assert [(run.reports[0].model, run.reports[0].in_graphs, run.recordings) for run in runs] == [
        ("Upscaler", 3, count) for count in (2, 0, 0)
    ]
    assert compiled["add_bias"] and compiled["leaky_relu"] == compiled["upsample_convolve"] == 2


def test_an_edit_with_a_reference_records_nothing_at_a_new_size(rig):
    edit = prompt_for("qwen_image", reference=4, method="index_timestep_zero")
    sizes = (64, 64), (96, 64), (64, 112)
    runs = rig.follows(*(drawn_by("qwen_image", IN_FP32, FAST, positive=edit, size=size, cfg=1.0) for size in sizes))
    assert [run.recordings for run in runs] == [1, 0, 0]


@custom_node
def rebuilt(change):
    import nodes

    (model,) = nodes.UNETLoader().load_unet("tiny_qwen_image.safetensors", "default")
    network = model.model.diffusion_model
    if change == "second name":
        network.blocks = torch.nn.ModuleList(network.transformer_blocks)
        return model
    stock = type(network.transformer_blocks[0])
    own = type("OwnBlock", (stock,), {"forward": lambda *a, **k: CALLS.append(1) or stock.forward(*a, **k)})
    for block in network.transformer_blocks:
        block.__class__ = own
    return model


def test_blocks_under_two_names_count_once(rig):
    rig.comfyui.stand_in("tiny_qwen_image.safetensors")
    (run,) = rig.follows(drawn_by("qwen_image", FAST, model=rebuilt("second name")))
    assert (run.unet.blocks, of_its_blocks(run.unet).work_in_graphs) == (2, 1)
    assert run.unet.line().startswith("Model on cuda") and run.unet.as_dict()["model"] == "UNet"


def test_a_packs_block_class_falls_back_but_its_attention_is_sped_up(rig):
    rig.comfyui.stand_in("tiny_qwen_image.safetensors")
    (run,) = rig.follows(drawn_by("qwen_image", FAST, model=rebuilt("own blocks")), in_graphs=False)
    assert "OwnBlock runs code from test_any_model.py" in run.unet.line() and run.calls
    assert "transformer_blocks.0.attn" in run.unet.replayed and of_its_blocks(run.unet).share().startswith("99%")


@pytest.mark.parametrize("second", ["z_image", "flux"])
def test_a_guiders_second_model_gets_its_own_status_line(rig, second):
    rig.require("DualModelGuider")
    first, other = FAST(transformer("flux")), node.UNETLoader(unet_name=f"tiny_{second}_b.safetensors")
    conds = {"positive": prompt_for("flux"), "negative": prompt_for(second, "mistake")}
    workflow = node.SamplerCustomAdvanced(
        noise=node.RandomNoise(noise_seed=1),
        guider=node.DualModelGuider(model=first, model_negative=other, cfg=3.0, **conds),
        sampler=node.KSamplerSelect(sampler_name="euler"),
        sigmas=node.BasicScheduler(model=first, scheduler="simple", steps=2),
        latent_image=node.EmptyLatentImage(width=64, height=64),
    )
    (run,) = rig.follows(workflow)
    assert [(each.title, of_its_blocks(each).share()) for each in run.reports] == [
        (title, "100% of the work sped up") for title in ("Model", "Second model")
    ]


@custom_node
def z_image_control():
    import comfy.model_management as manager
    import comfy.model_patcher
    import comfy.ops
    from comfy.ldm.lumina.controlnet import ZImage_Control

    from onediff_comfy.runner.standins.weights import eager_layers

    sizes = {"dim": 256, "n_heads": 8, "n_kv_heads": 8, "n_control_layers": 3}
    with eager_layers():
        network = ZImage_Control(**sizes, refiner_control=True, operations=comfy.ops.manual_cast)
    for name, weight in network.named_parameters():
        weight.data = draw(name, *weight.shape) + (weight.ndim == 1 and "norm" in name)
    return comfy.model_patcher.ModelPatcher(network, manager.get_torch_device(), torch.device("cpu"))


@custom_node
def flat_encoder():
    def encode(pixels):
        return draw("hint", 1, 16, pixels.shape[1] // 8, pixels.shape[2] // 8)

    return types.SimpleNamespace(encode=encode, spacial_compression_encode=lambda: 8)


def test_a_controlnet_that_comes_as_a_model_patch(rig):
    rig.require("ZImageFunControlnet")
    control = patch("ZImageFunControlnet", model_patch=z_image_control(), vae=flat_encoder(), image=image((64, 64)))
    workflow, plain = drawn_by("z_image", IN_FP32, FAST, control, cfg=1.0), drawn_by("z_image", IN_FP32, cfg=1.0)
    (run,) = rig.follows(workflow, baseline=plain, in_graphs=False)
    assert of_its_blocks(run.unet).work_in_graphs == of_its_blocks(run.controlnet).work_in_graphs == 1


@custom_node
def lllite():
    import comfy.model_management as manager
    import comfy.model_patcher
    import comfy.ops
    from comfy.ldm.anima.lllite import AnimaLLLite

    from onediff_comfy.runner.standins.weights import eager_layers

    layers = {f"conditioning1.{name}": (16, 3) for name in ("conv1", "conv3", "proj", "resblocks.0.conv1")}
    for target in ("0_self_attn_v_proj", "1_cross_attn_q_proj", "1_mlp_layer1"):
        layers |= {f"dit_blocks_{target}.down": (8, 64), f"dit_blocks_{target}.cond_to_film": (16, 16)}
    shapes = {f"lllite_{name}.weight": torch.empty(shape) for name, shape in layers.items()}
    with eager_layers():
        network = AnimaLLLite(shapes, None, operations=comfy.ops.manual_cast)
    for name, weight in network.named_parameters():
        weight.data = 3 * draw(name, *weight.shape) + (weight.ndim == 1 and "norm" in name)
    return comfy.model_patcher.ModelPatcher(network, manager.get_torch_device(), torch.device("cpu"))


def test_animas_lllite_is_a_graph_break(rig):
    rig.require("AnimaLLLiteApply")
    guided = [patch("AnimaLLLiteApply", model_patch=lllite(), image=image((64, 64)), strength=s) for s in (10.0, -10.0)]
    workflows = [drawn_by("cosmos", IN_FP32, FAST, each, cfg=1.0) for each in guided]
    first, second = rig.follows(*workflows, baseline=drawn_by("cosmos", IN_FP32, cfg=1.0), in_graphs=False)
    assert first.unet.opaque == {"AnimaLLLiteAttentionPatch", "AnimaLLLiteMLPPatch"} and not second.recordings
    assert first.unet.in_graphs == 2 and not first.unet.fallbacks


def test_comfyuis_allocation_recorder_is_off_during_our_calls(rig, monkeypatch):
    """Imitates `model_prefetch` of ComfyUI after 0.33, with a forward that starts the recorder."""
    from comfy.ldm.flux.model import Flux

    def begin(device):
        opened.append(prefetch.malloc_graph_enabled(device))

    @contextmanager
    def pause():
        opened.append("paused")
        yield

    opened, forward = [], Flux.forward_orig
    prefetch = sys.modules.get("comfy.model_prefetch") or types.ModuleType("comfy.model_prefetch")
    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", prefetch)
    ported = {"malloc_graph_enabled": lambda device: True, "malloc_graph_begin": begin, "pause_malloc_graph": pause}
    for name, function in ported.items():
        monkeypatch.setattr(prefetch, name, function, raising=False)
    monkeypatch.setattr(Flux, "forward_orig", lambda *a, **k: prefetch.malloc_graph_begin("cuda") or forward(*a, **k))
    assert rig.ours(drawn_by("flux", FAST, cfg=1.0)).unet.replays and opened == ["paused", False] * 2
    rig.stock(drawn_by("flux", cfg=1.0), fresh=True)
    assert opened[4:] == [True] * 2
