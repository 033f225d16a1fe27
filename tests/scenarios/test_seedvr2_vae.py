"""SeedVR2's VAE passes its blocks an Enum member, and the last frames of its layers in a dict."""

import pytest

from support.adapters import draw
from support.rig import vae_dtype
from support.workflows import custom_node, node


@custom_node
def seedvr2_vae(gib):
    """Builds SeedVR2's VAE, which convolves in strips and normalises in chunks above `gib` GiB."""
    from zoo import building

    vae = building.load_vae("seedvr2_vae", "tiny")
    vae.first_stage_model.set_memory_limit(gib, gib)
    return vae


@custom_node
def latent(name, frames):
    return {"samples": 10 * draw(name, 1, 16, frames, 4, 6)}


@pytest.fixture(autouse=True)
def available(rig, monkeypatch):
    from zoo import building

    if not building.is_available("seedvr2_vae"):
        pytest.skip("this ComfyUI has no SeedVR2")
    monkeypatch.setattr("comfy.ldm.seedvr.vae._NORM_LIMIT", float("inf"))


@pytest.mark.parametrize("gib", [0.5, 0.0006, 0.00012], ids=["whole", "in strips", "in tiles"])
@pytest.mark.parametrize("frames", [1, 4], ids=["picture", "video"])
def test_decoding(rig, compiled, frames, gib):
    vae = node.VaeSpeedup(vae=seedvr2_vae(gib))
    first, second = rig.follows(
        *[node.VAEDecode(samples=latent(name, frames), vae=vae) for name in "ab"], dtype=vae_dtype(), in_graphs=False
    )
    assert first.vae.work_in_graphs > 0.9 and not second.recordings
    assert compiled["norm_groups"] and not (compiled["pad"] or compiled["tile"])
    assert bool(compiled["sum"]) == (frames == 1) and not compiled["chunk"]
    assert bool(compiled["split"]) == (frames > 1 and gib < 0.0006)  # A video's many strips are not merged.


@pytest.mark.parametrize("frames", [1, 4], ids=["picture", "video"])
def test_encoding(rig, frames):
    pictures = [node.VAEDecode(samples=latent(name, frames), vae=seedvr2_vae(0.5)) for name in "ab"]
    vae = node.VaeSpeedup(vae=seedvr2_vae(0.5))
    first, _ = rig.follows(
        *[node.VAEEncode(pixels=pixels, vae=vae) for pixels in pictures], dtype=vae_dtype(), in_graphs=False
    )
    assert first.vae.work_in_graphs > 0.9
