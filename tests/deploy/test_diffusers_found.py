"""Compares pipelines whose blocks are found by structure with the same pipelines run eagerly."""

import diffusers
import peft
import pytest
import torch

from onediff_comfy.deploy.diffusers import deploy_pipeline, take_reports
from support.engines import make_cuda_runnable
from support.pipelines import TOLERANCE, distance, noise, pipeline, prompt, seeded, union_controlnet

WIDTHS = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}


@pytest.fixture(autouse=True)
def _runnable(monkeypatch):
    make_cuda_runnable(monkeypatch)


def with_transformer(kind, transformer, text_encoders):
    no_text = {part + number: None for part in ("text_encoder", "tokenizer") for number in text_encoders}
    levels = {"num_encoder_blocks": (1, 1), "num_decoder_blocks": (1, 1)}
    levels |= {f"{side}_block_out_channels": (16, 16) for side in ("encoder", "decoder")}
    vae = seeded(diffusers.AutoencoderTiny(**levels), 3)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    made = kind(transformer=seeded(transformer, 1), vae=vae, scheduler=scheduler, **no_text)
    made.set_progress_bar_config(disable=True)
    return made


def flux():
    depth = {"num_layers": 2, "num_single_layers": 2}
    transformer = diffusers.FluxTransformer2DModel(in_channels=16, axes_dims_rope=(4, 4, 8), **depth, **WIDTHS)
    return with_transformer(diffusers.FluxPipeline, transformer, ("", "_2"))


def sd3():
    sizes = {"in_channels": 4, "out_channels": 4, "num_layers": 3, "caption_projection_dim": 32}
    transformer = diffusers.SD3Transformer2DModel(**sizes, **WIDTHS)
    return with_transformer(diffusers.StableDiffusion3Pipeline, transformer, ("", "_2", "_3"))


def draw(pipe, side=16, seed=0, steps=3, **options):
    text = {"prompt_embeds": noise(seed, 1, 7, 32), "pooled_prompt_embeds": noise(seed + 1, 1, 32)}
    settings = {"num_inference_steps": steps, "guidance_scale": 1.0, "generator": torch.Generator().manual_seed(0)}
    return pipe(height=side, width=side, output_type="pt", **text, **settings, **options).images


@pytest.mark.parametrize("make", [flux, sd3])
def test_a_transformer_and_its_vae_run_in_graphs_at_any_size(make):
    eager = make()
    fast = deploy_pipeline(eager, "cuda")
    for options in ({}, {"seed": 5}, {"side": 24}):
        assert distance(draw(fast, **options), draw(eager, **options)) < TOLERANCE
        reports = take_reports(fast)
        assert reports.keys() == {"transformer", "vae"}
        assert all(report.in_graphs == report.blocks > 0 for report in reports.values()), reports
    assert distance(draw(eager), draw(eager, seed=5)) > 2 * TOLERANCE and not reports["transformer"].recordings


def add_lora(pipe):
    torch.manual_seed(0)
    pipe.transformer.add_adapter(peft.LoraConfig(r=4, target_modules=["to_v", "proj_mlp"], init_lora_weights=False))


def skip_later_blocks(pipe):
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=10))


def reuse_attention(pipe):
    config = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(-1, 1001),
        current_timestep_callback=lambda: 500,
    )
    pipe.transformer.enable_cache(config)


@pytest.mark.parametrize("edit", [add_lora, skip_later_blocks, reuse_attention])
def test_an_edit_after_deploying_takes_effect(edit):
    eager = flux()
    fast = deploy_pipeline(eager, "cuda")
    before = draw(fast, steps=4)
    take_reports(fast)
    edit(eager)
    wanted = draw(eager, steps=4)
    assert distance(draw(fast, steps=4), wanted) < TOLERANCE < distance(before, wanted)
    assert take_reports(fast)["transformer"].replays


def test_a_union_controlnet_follows_its_mode():
    eager = pipeline(diffusers.StableDiffusionXLControlNetUnionPipeline, controlnet=union_controlnet())
    fast = deploy_pipeline(eager, "cuda")

    def run(pipe, mode):
        return pipe(**prompt(), control_image=[noise(21, 1, 3, 16, 16).sigmoid()], control_mode=[mode]).images

    found, wanted = ([run(pipe, mode) for mode in (0, 3)] for pipe in (fast, eager))
    assert max(map(distance, found, wanted)) < TOLERANCE < distance(*wanted)
    assert take_reports(fast)["controlnet"].in_graphs >= 5


@pytest.mark.oneflow
@pytest.mark.skipif(torch.cuda.is_available(), reason="OneFlow runs here on a CPU")
def test_oneflow_runs_a_discovered_model_as_stock_and_reports_it():
    eager = flux()
    fast = deploy_pipeline(eager, "oneflow")
    assert torch.equal(draw(fast), draw(eager))
    assert "runs as stock because the oneflow engine runs only" in take_reports(fast)["transformer"].line()
