"""Wan 2.1's VAE, whose blocks carry their last frames from one chunk of a video to the next."""

import pytest
import torch

from support.adapters import draw
from support.rig import has_dynamic_vram, vae_dtype
from support.workflows import custom_node, node

VAE = node.VaeSpeedup(vae=node.VAELoader(vae_name="tiny_wan_vae.safetensors"))


@custom_node
def latent(seed, batch, frames, height, width):
    return {"samples": (16 * frames * height * width) ** 0.5 * draw(seed, batch, 16, frames, height, width)}


@custom_node
def video(seed, frames, height, width):
    return (draw(seed, frames, height, width, 3) * (3 * height * width) ** 0.5).sigmoid()


def decoded(*shape, seed="a", vae=VAE):
    return node.VAEDecode(samples=latent(seed, *shape), vae=vae)


def test_pictures_of_any_size(rig):
    workflows = decoded(1, 1, 4, 4), decoded(1, 1, 4, 4, seed="b"), decoded(1, 1, 3, 5), decoded(2, 1, 6, 2)
    _, *later = rig.follows(*workflows, dtype=vae_dtype())
    assert not any(run.recordings for run in later)


@pytest.mark.parametrize("frames", [2, 5])
def test_videos(rig, frames):
    workflows = decoded(1, frames, 2, 3), decoded(1, frames, 2, 3, seed="b"), decoded(1, frames, 4, 2)
    first, *later = rig.follows(*workflows, dtype=vae_dtype())
    assert not any(run.recordings for run in later)
    assert torch.equal(rig.ours(workflows[0]).value, first.value)


def test_a_picture_and_then_a_video(rig):
    """The attention block is passed the same tensors in both, and the earlier frames only in the second."""
    rig.follows(decoded(1, 1, 4, 4), decoded(1, 2, 2, 3), decoded(1, 1, 3, 5), dtype=vae_dtype())


@pytest.mark.parametrize("frames", [1, 9])
def test_encoding(rig, frames):
    workflows = [node.VAEEncode(pixels=video(seed, frames, 16, 24), vae=VAE) for seed in "ab"]
    assert all(run.value.is_contiguous() for run in rig.follows(*workflows, dtype=vae_dtype()))


def test_tiles(rig):
    tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 8, "temporal_overlap": 4}
    rig.follows(node.VAEDecodeTiled(samples=latent("a", 1, 3, 10, 3), vae=VAE, **tiles), dtype=vae_dtype())


@pytest.mark.parametrize("frames", [1, 2])
def test_the_kernels_give_stocks_picture(rig, with_kernels, compiled, frames):
    (run,) = rig.follows(decoded(1, frames, 2, 2), dtype=vae_dtype())
    assert compiled["norm_channels"] and compiled["convolve"] and compiled["upsample_convolve"] and not run.vae.notes
    assert not (compiled["normalize"] or compiled["conv3d"])
    assert bool(compiled["convolve_frames"]) == (frames > 1) or rig.comfyui.version == "0.3.75"
    assert compiled["interpolate"] <= has_dynamic_vram()  # Dynamic VRAM casts the smallest weight per call.


@pytest.mark.every_engine
def test_the_last_frames_of_each_chunk_reach_the_next(rig):
    (run,) = rig.follows(decoded(1, 3, 2, 2), dtype=vae_dtype(), in_graphs=rig.engine == "cuda")
    assert run.vae.replays
