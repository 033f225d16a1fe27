"""Compares whole deployed pipelines with the same pipelines run eagerly."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import accelerate
import diffusers
import pytest
import torch
import transformers
from diffusers.models.attention import BasicTransformerBlock

import onediff_comfy
from onediff_comfy.deploy.backends import ENGINES as REAL_ENGINES
from onediff_comfy.deploy.backends import NoEngine
from onediff_comfy.deploy.diffusers import deploy_pipeline, take_reports
from support.engines import ENGINES, make_cuda_runnable
from support.pipelines import DEVICE, DTYPE, TOLERANCE, controlnet, distance, img2img, noise, pipeline, prompt

each_engine = pytest.mark.parametrize("engine", ENGINES)


@pytest.fixture(autouse=True)
def _runnable(monkeypatch):
    make_cuda_runnable(monkeypatch)


def assert_all_in_graphs(fast, engine):
    reports = take_reports(fast)
    assert set(reports) == {"unet", "controlnet", "vae"}
    for report in reports.values():
        assert report.engine == engine and report.replays and not report.fallbacks, report.line()
    return reports


@each_engine
def test_controlnet_img2img_follows_each_new_condition_without_a_new_recording(engine):
    eager = pipeline()
    fast = deploy_pipeline(eager, engine)
    first = img2img(fast)
    assert distance(first, img2img(eager)) < TOLERANCE
    assert_all_in_graphs(fast, engine)
    for change in (
        {"pooled_prompt_embeds": 5 * prompt(5)["pooled_prompt_embeds"]},  # This and the next are in added_cond_kwargs.
        {"original_size": (700, 300), "crops_coords_top_left": (50, 90)},
        {"prompt_embeds": 5 * prompt(5)["prompt_embeds"]},
        {"control_image": noise(7, 1, 3, 16, 16).mul(9).sigmoid(), "controlnet_conditioning_scale": 3.0},
    ):
        found, wanted = img2img(fast, **change), img2img(eager, **change)
        assert distance(found, wanted) < TOLERANCE < distance(first, wanted), list(change)
        assert not any(report.recordings for report in assert_all_in_graphs(fast, engine).values())


@each_engine
def test_a_controlnet_that_was_on_the_cpu_is_deployed_once_it_has_moved(engine):
    eager = pipeline(controlnet=controlnet(device="cpu").double())
    fast = deploy_pipeline(eager, engine).to(DEVICE, eager.unet.dtype)
    assert distance(img2img(fast), img2img(eager)) < TOLERANCE
    assert_all_in_graphs(fast, engine)


@each_engine
def test_several_controlnets_in_guess_mode(engine):
    eager = pipeline(controlnet=[controlnet(2), controlnet(5)])
    fast, options = deploy_pipeline(eager, engine), {"controlnet_conditioning_scale": [0.5, 1.5], "guess_mode": True}
    assert distance(img2img(fast, **options), img2img(eager, **options)) < TOLERANCE
    assert {name[:6] for name in assert_all_in_graphs(fast, engine)["controlnet"].replayed} == {"nets.0", "nets.1"}


@each_engine
def test_odd_sizes(engine):
    """Runs several odd sizes, and then the first one again."""
    sizes = [(6, 10), (10, 14), (14, 6), (18, 22), (26, 10), (30, 34), (38, 6), (4, 42), (46, 18), (22, 50), (54, 14)]
    sizes = [*sizes, (58, 62), (66, 10), (6, 10)] if engine == "cuda" else sizes[:2]  # OneFlow builds slowly.
    eager = pipeline()
    fast = deploy_pipeline(eager, engine)
    for size in sizes:
        assert distance(img2img(fast, *size), img2img(eager, *size)) < TOLERANCE, size
        assert_all_in_graphs(fast, engine)


class ReferenceOnly(diffusers.StableDiffusionXLPipeline):
    """Runs the UNet on a reference before each step. Replaced forwards store its activations and then reuse them."""

    def __call__(self, reference, adain, **inputs):
        hacked = [m for m in self.unet.modules() if isinstance(m, BasicTransformerBlock)]
        for block in hacked:
            block.bank, block.forward = [], self._attend.__get__(block)
        if adain:
            hacked.append(middle := self.unet.mid_block)
            middle.bank, middle.forward = [], self._match_statistics.__get__(middle)
        step = self.scheduler.scale_model_input

        def look_first(latents, t):
            added = {"text_embeds": noise(1, 2, 32), "time_ids": noise(2, 2, 6)}
            self.unet(reference, t, inputs["prompt_embeds"].repeat(2, 1, 1), added_cond_kwargs=added)
            return step(latents, t)

        self.scheduler.scale_model_input = look_first
        try:
            return super().__call__(**inputs)
        finally:
            del self.scheduler.scale_model_input
            for block in hacked:
                assert not block.bank
                del block.bank, block.forward

    @staticmethod
    def _attend(block, x, encoder_hidden_states=None, **_):
        normed = block.norm1(x)
        if block.bank:
            x = x + block.attn1(normed, torch.cat([normed, block.bank.pop()], 1))
        else:
            block.bank.append(normed)
            x = x + block.attn1(normed)
        x = x + block.attn2(block.norm2(x), encoder_hidden_states)
        return x + block.ff(block.norm3(x))

    @staticmethod
    def _match_statistics(block, x, *args, **kwargs):
        x.view(len(x), -1)  # Third-party code relies on contiguous tensors.
        x = type(block).forward(block, x, *args, **kwargs)
        mean = x.mean((2, 3), keepdim=True)
        if block.bank:
            return x - mean + block.bank.pop()
        block.bank.append(mean)
        return x


@each_engine
@pytest.mark.parametrize("adain", [False, True])
def test_reference_only_equals_eager_and_leaves_the_graphs_usable(engine, adain):
    eager = pipeline(ReferenceOnly)
    fast = deploy_pipeline(eager, engine)

    def plain(pipe):
        return diffusers.StableDiffusionXLPipeline.__call__(pipe, height=16, width=16, **prompt()).images

    def with_reference(pipe, seed):
        return pipe(3 * noise(seed, 2, 4, 8, 8), adain, height=16, width=16, **prompt()).images

    before = previous = plain(fast)
    for seed in (1, 2):
        take_reports(fast)
        found, wanted = with_reference(fast, seed), with_reference(eager, seed)
        assert distance(found, wanted) < TOLERANCE < distance(previous, wanted)
        report, previous = take_reports(fast)["unet"], wanted
        assert report.in_graphs and "BasicTransformerBlock has a torch hook or a replaced forward" in report.line()
    assert distance(plain(fast), before) < TOLERANCE and not take_reports(fast)["unet"].fallbacks


@each_engine
def test_freeu_and_a_tiled_vae_that_are_switched_on_through_the_original(engine):
    eager = pipeline()
    fast = deploy_pipeline(eager, engine)
    before = img2img(fast, 16, 24)
    eager.enable_freeu(s1=0.6, s2=0.4, b1=1.5, b2=1.6)
    eager.vae.enable_tiling()
    wanted = img2img(eager, 16, 24)
    assert distance(img2img(fast, 16, 24), wanted) < TOLERANCE < distance(before, wanted)
    assert_all_in_graphs(fast, engine)


@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_cpu_offload(offload):
    eager = pipeline()
    wanted, fast = img2img(eager), deploy_pipeline(eager, "cuda")
    img2img(fast)
    if offload == "model":
        fast.enable_model_cpu_offload(device=DEVICE)
    else:  # What enable_sequential_cpu_offload does, which itself needs a GPU.
        for model in (fast.unet, fast.controlnet, fast.vae):
            accelerate.cpu_offload(model, DEVICE)
    for _ in range(2):
        take_reports(fast)
        assert distance(img2img(fast), wanted) < TOLERANCE
        assert fast.unet.device.type == {"model": "cpu", "sequential": "meta"}[offload]
    if offload == "model":
        assert_all_in_graphs(fast, "cuda")
    else:
        assert "replaced forward" in take_reports(fast)["unet"].line()
    fast.remove_all_hooks()
    assert distance(img2img(fast.to(DEVICE)), wanted) < TOLERANCE
    assert_all_in_graphs(fast, "cuda")


def test_a_text_encoder_does_not_keep_blocks_out_of_graphs():
    """Building a text encoder makes transformers add a method to torch.nn.Module."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes))
    fast = deploy_pipeline(pipeline(), "cuda")
    img2img(fast)
    assert_all_in_graphs(fast, "cuda")


def test_original_pipeline_is_unchanged():
    eager = pipeline()
    modules = [m for name in ("unet", "controlnet", "vae") for m in getattr(eager, name).modules()]
    before, states = img2img(eager), [(type(m), dict(vars(m)), dict(m._modules)) for m in modules]
    fast = deploy_pipeline(deploy_pipeline(eager), "cuda")
    img2img(fast)
    assert_all_in_graphs(fast, "cuda")
    assert states == [(type(m), vars(m), m._modules) for m in modules]
    assert torch.equal(img2img(eager), before)
    assert not take_reports(eager) and not take_reports(fast)["unet"].replays


def test_a_pipeline_that_is_made_from_a_deployed_one_is_deployed_too():
    eager, kind = pipeline(), diffusers.StableDiffusionXLControlNetPipeline
    fast, stock = (kind.from_pipe(pipe, dtype=DTYPE) for pipe in (deploy_pipeline(eager, "cuda"), eager))
    found, wanted = (pipe(image=noise(1, 1, 3, 16, 16).sigmoid(), **prompt()).images for pipe in (fast, stock))
    assert distance(found, wanted) < TOLERANCE and not take_reports(stock)
    assert_all_in_graphs(fast, "cuda")


def test_a_component_that_is_replaced_on_one_pipeline_stays_on_the_other():
    eager = pipeline()
    fast, before = deploy_pipeline(eager, "cuda"), img2img(eager)
    eager.scheduler = diffusers.DDIMScheduler.from_config(eager.scheduler.config)
    assert distance(img2img(fast), before) < TOLERANCE < distance(img2img(eager), before)
    fast.scheduler = eager.scheduler
    assert distance(img2img(fast), img2img(eager)) < TOLERANCE


def test_saving_and_copying_give_stock_models(tmp_path):
    fast = deploy_pipeline(pipeline())
    fast.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["unet"] == ["diffusers", "UNet2DConditionModel"]
    loaded = diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "unet")
    for other in (loaded, copy.deepcopy(fast.unet), pickle.loads(pickle.dumps(fast.unet))):
        assert type(other) is diffusers.UNet2DConditionModel
        assert torch.equal(other.conv_in.weight.to(fast.unet.conv_in.weight), fast.unet.conv_in.weight)


def test_missing_engine_warns_once_under_auto_and_raises_if_named(monkeypatch, caplog):
    for engine in REAL_ENGINES.values():
        monkeypatch.setattr(type(engine), "why_unavailable", lambda *_: "there is none here")
    eager = pipeline()
    assert torch.equal(img2img(deploy_pipeline(eager)), img2img(eager))
    assert caplog.text.count("unet runs as stock because") == 1
    with pytest.raises(NoEngine, match="there is none here"):
        img2img(deploy_pipeline(eager, "cuda"))


@pytest.mark.parametrize(
    ("kind", "why"), [(diffusers.ModelMixin, "has no list of blocks"), (torch.nn.Identity, "is no diffusers model")]
)
def test_unsupported_component_stays_eager(caplog, kind, why):
    eager = pipeline()
    eager.vae = kind()
    assert deploy_pipeline(eager).vae is eager.vae
    assert f"vae runs as stock because {kind.__name__} {why}" in caplog.text


def test_bad_arguments():
    with pytest.raises(TypeError, match="a diffusers pipeline is needed, not a Linear"):
        onediff_comfy.deploy_pipeline(torch.nn.Linear(1, 1))
    with pytest.raises(NoEngine, match="there is no engine 'tensorrt'"):
        onediff_comfy.deploy_pipeline(pipeline(), "tensorrt")


WITHOUT_COMFYUI = """
import runpy, sys
runpy.run_path("../__main__.py")["import_clone"]()
import pytest
from onediff_comfy import deploy_pipeline
from onediff_comfy.deploy.diffusers import take_reports
from support import engines, pipelines

engines.make_cuda_runnable(pytest.MonkeyPatch())
fast = deploy_pipeline(pipelines.pipeline(), "cuda")
pipelines.img2img(fast)
assert all(report.replays for report in take_reports(fast).values())
print([name for name in sys.modules if name.startswith(("comfy", "onediff_comfy.host", "onediff_comfy.nodes"))])
"""


def test_comfyui_is_never_imported():
    done = subprocess.run([sys.executable, "-c", WITHOUT_COMFYUI], cwd=Path(__file__).parents[1], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.decode().splitlines()[-1] == "[]"
