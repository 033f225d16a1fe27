"""Sizes, batches, prompt lengths, areas and model families."""

import random

import pytest
import torch

from onediff_comfy.deploy import backends
from onediff_comfy.deploy.cycle.block import DeployableBlock
from onediff_comfy.host.models import discover
from support.adapters import draw
from support.rig import vae_dtype
from support.workflows import (
    FAST,
    checkpoint,
    control,
    custom_node,
    decoded,
    fast_net,
    image,
    node,
    patch,
    picture,
    sag,
    text,
)

PLAIN = picture(FAST)
ON_GPU = torch.cuda.is_available()


@pytest.mark.every_engine
def test_sizes_that_are_only_multiples_of_eight(rig):
    """The last two sizes differ only in the output size that the upsamplers are asked for."""
    sizes = [(128, 128), (104, 152), (120, 120), (128, 128)]
    runs = rig.follows(*(picture(FAST, size=size, controls=[control()]) for size in sizes))
    assert runs[-1].recordings == 0


@pytest.mark.parametrize("seed", range(6 if ON_GPU else 1))
def test_after_two_sizes_no_size_batch_or_prompt_runs_stock_code(rig, monkeypatch, seed):
    def workflow(size, batch, words, cfg):
        options = {"positive": "a house by the sea " * words, "controls": [control()], "cfg": cfg, "steps": 2}
        return decoded(picture(FAST, sag(), size=size, batch=batch, **options))

    def count_eager_calls():
        for name in ("_eager", "_record_eager"):
            monkeypatch.setattr(DeployableBlock, name, counted(getattr(DeployableBlock, name)))

    def counted(method):
        def call(block, *args):
            eager.append(block.name)
            return method(block, *args)

        return call

    pick, eager = random.Random(seed), []
    # A GPU takes another attention path for a picture with few tokens, and so another branch of the VAE's code.
    first = [workflow(size, 1, 1, 3.0) for size in [(64, 64), (96, 72), (416, 384), (384, 424)][: 4 if ON_GPU else 2]]
    sizes = [tuple(8 * pick.randint(8, 60 if ON_GPU else 20) for _ in range(2)) for _ in range(4)]
    later = [workflow(size, pick.randint(1, 3), pick.choice([1, 20, 40]), pick.choice([2.0, 3.0])) for size in sizes]
    runs = rig.follows(*first, count_eager_calls, *later, dtype=vae_dtype(), thresholds=True)
    assert not eager and not any(run.recordings for run in runs[len(first) :])


def test_a_size_gives_the_same_bits_whatever_sizes_came_before(rig, monkeypatch):
    workflow = decoded(picture(FAST, sag(), controls=[control()], size=(104, 152)))
    first = rig.ours(workflow)
    monkeypatch.setitem(backends.ENGINES, "cuda", type(backends.ENGINES["cuda"])())
    rig.comfyui.free_memory()
    for size in [(64, 64), (200, 96)]:
        rig.ours(decoded(picture(FAST, sag(), controls=[control()], size=size, batch=2, positive="a house " * 60)))
    later = rig.ours(workflow)
    assert first.recordings > later.recordings == 0 and torch.equal(first.value, later.value)


def test_batches_and_cfg_one(rig):
    runs = rig.follows(PLAIN, picture(FAST, batch=2), PLAIN, picture(FAST, cfg=1.0), picture(FAST, cfg=1.0, batch=2))
    assert runs[2].recordings == runs[4].recordings == 0


def test_a_long_prompt_is_not_truncated(rig):
    long = "a house by the sea " * 20
    runs = rig.follows(PLAIN, picture(FAST, positive=long + "at night"), picture(FAST, positive=long + "in snow " * 20))
    assert runs[2].recordings == 0


def test_area_and_masked_conditioning(rig):
    def with_extra(cond):
        return picture(FAST, positive=node.ConditioningCombine(conditioning_1=text("a house"), conditioning_2=cond))

    half = node.FeatherMask(mask=node.SolidMask(width=128, height=128), left=128)
    runs = rig.follows(
        with_extra(node.ConditioningSetArea(conditioning=text("the moon"), strength=4.0)),
        with_extra(node.ConditioningSetArea(conditioning=text("the moon"), strength=4.0, x=64, y=64)),
        with_extra(node.ConditioningSetMask(conditioning=text("the moon"), mask=half, strength=4.0)),
        baseline=PLAIN,
    )
    assert runs[1].recordings == 0


@pytest.mark.every_engine
def test_the_same_seed_gives_the_same_bits(rig):
    workflow = picture(FAST, sag(), controls=[control()])
    first, _, again = (rig.ours(each) for each in (workflow, picture(FAST, seed=2), workflow))
    again.assert_all_in_graphs(rig.engine)
    assert torch.equal(first.value, again.value)


@pytest.mark.parametrize("family", ["sd15", "sd2", "refiner", "ssd1b"])
@pytest.mark.every_engine
def test_a_family_of_unets(rig, family):
    controls = [control(fast_net("tiny_sd15_controlnet"))] if family == "sd15" else []
    _, second = rig.follows(*(picture(FAST, family=family, controls=controls, seed=seed, steps=2) for seed in (1, 2)))
    assert second.recordings == 0


@pytest.mark.parametrize("family", ["sdxl_inpaint", "sd15_inpaint"])
def test_an_inpainting_model(rig, family):
    def workflow(pixels):
        conds = node.InpaintModelConditioning(
            positive=text("a house", family),
            negative=text("fog", family),
            vae=checkpoint(family)[2],
            pixels=pixels,
            mask=node.FeatherMask(mask=node.SolidMask(width=128, height=128), left=128),
            noise_mask=False,
        )
        return picture(FAST, family=family, positive=conds[0], negative=conds[1], steps=2)

    rig.follows(workflow(image()), workflow(image(inverted=True)))


@custom_node
def video_conditioning(seed):
    first_frame = {"concat_latent_image": 16 * draw(f"{seed} frame", 1, 4, 8, 8), "motion_bucket_id": 127, "fps": 6}
    return [[6 * draw(seed, 1, 1, 32), first_frame]]


@pytest.mark.every_engine
def test_stable_video_diffusion(rig):
    def workflow(seed, *chain):
        conds = {"positive": video_conditioning(seed), "negative": video_conditioning("none")}
        model = node.ImageOnlyCheckpointLoader(ckpt_name="tiny_svd.safetensors")
        return picture(FAST, *chain, model=model, size=(64, 64), batch=3, steps=2, **conds)

    ramps = (workflow("b", patch(f"Video{shape}CFGGuidance")) for shape in ("Linear", "Triangle"))
    rig.follows(workflow("a"), workflow("b"), *ramps)


def test_a_model_without_blocks_passes_through_with_a_notice(rig, monkeypatch):
    monkeypatch.setattr(discover, "block_classes", lambda network: set())
    model = node.UNETLoader(unet_name="mmdit.safetensors")
    latent = node.EmptySD3LatentImage(width=64, height=64)
    workflow = picture(FAST, model=model, latent=latent)
    run = rig.ours(workflow)
    assert torch.equal(run.value, rig.stock(workflow).value) and run.value.isfinite().all()
    assert run.statuses == ["Model runs as stock because OpenAISignatureMMDITWrapper has no list of blocks"]
