import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from onediff_comfy.deploy.cycle.block import DeployableBlock
from onediff_comfy.deploy.model.proxy import shallow
from support.adapters import draw, eager_layers, weights_for
from support.rig import distance, has_dynamic_vram, tolerance, vae_dtype
from support.workflows import checkpoint, custom_node, image, node

_PREFIX = "first_stage_model."


def vae(family="sdxl"):
    return node.VaeSpeedup(vae=checkpoint(family)[2])


@custom_node
def latent(seed, batch=1, height=8, width=8):
    return {"samples": draw(seed, batch * 4 * height * width).mul(20).view(batch, 4, height, width)}


def decoded(samples, autoencoder=None):
    return node.VAEDecode(samples=samples, vae=autoencoder or vae())


@pytest.mark.every_engine
def test_decoding_follows_the_latent_and_the_checkpoint(rig):
    _, *later, _ = rig.follows(
        decoded(latent("a")),
        decoded(latent("b")),
        decoded(latent("b"), vae("sdxl_b")),
        decoded(latent("b", 2, 5, 9)),
        dtype=vae_dtype(),
    )
    assert [run.recordings for run in later] == [0, 0]


def test_tiled_decoding(rig):
    def workflow(seed):
        return node.VAEDecodeTiled(samples=latent(seed, 1, 8, 12), vae=vae(), tile_size=64, overlap=0)

    _, second = rig.follows(workflow("a"), workflow("b"), dtype=vae_dtype())
    assert second.recordings == 0 and second.vae.replays > 3 * second.vae.blocks


def encoded(pixels, autoencoder=None):
    return node.VAEEncode(pixels=pixels, vae=autoencoder or vae())


def flat(color, side=64):
    return node.EmptyImage(width=side, height=side, color=color)


@pytest.mark.every_engine
def test_encoding_follows_the_picture(rig):
    pictures = [image((64, 64)), image((64, 64), inverted=True)]
    _, second = rig.follows(*map(encoded, pictures), dtype=vae_dtype())
    assert second.recordings == 0


def checkpoint_vae(precision=None):
    import comfy.sd
    import folder_paths

    file = load_file(folder_paths.get_full_path("checkpoints", "tiny_sdxl.safetensors"))
    weights = {name.removeprefix(_PREFIX): weight for name, weight in file.items() if name.startswith(_PREFIX)}
    return comfy.sd.VAE(sd=weights, dtype=precision and getattr(torch, precision))


vae_in = custom_node(checkpoint_vae)


@pytest.mark.parametrize("color", [0, 0xFFFFFF, 0x808080])
@pytest.mark.parametrize("precision, side", [("float32", 64), pytest.param("float16", 1024, marks=pytest.mark.gpu)])
@pytest.mark.every_engine
def test_flat_areas_are_encoded_as_well_as_in_stock(rig, color, precision, side):
    """On a flat picture stock's own rounding error is large, so both sides are measured against a wider dtype."""
    workflow = encoded(flat(color, side), node.VaeSpeedup(vae=vae_in(precision)))
    wider = "float32" if torch.cuda.is_available() else "float64"
    exact = rig.stock(encoded(flat(color, side), vae_in(wider))).value
    stocks_error = distance(rig.stock(workflow).value, exact)
    rig.ours(encoded(image((side, side)), workflow.inputs["vae"]))  # The flat picture is then a replay, and unchecked.
    run = rig.ours(workflow)
    run.assert_all_in_graphs(rig.engine)
    assert run.recordings == 0
    assert distance(run.value, exact) <= 2 * stocks_error + 10 * tolerance(getattr(torch, precision))


def test_running_out_of_memory_leads_to_comfyuis_tiling(rig, monkeypatch):
    import comfy.model_management

    forward = DeployableBlock.forward

    def short_of_memory(block, x, *args, **kwargs):
        if x.shape[-1] > 8 * 128:  # Wider than any of ComfyUI's tiles.
            raise getattr(comfy.model_management, "OOM_EXCEPTION", torch.cuda.OutOfMemoryError)("out of memory")
        return forward(block, x, *args, **kwargs)

    samples = latent("a", 1, 1, 136)
    monkeypatch.setattr(DeployableBlock, "forward", short_of_memory)
    run = rig.ours(decoded(samples))
    run.assert_all_in_graphs(rig.engine)
    error = distance(run.value, rig.stock(tiled_as_after_a_failure(samples, vae())).value)
    assert error <= tolerance(vae_dtype()) and 2 * error < distance(run.value, rig.stock(decoded(samples)).value)


@custom_node
def tiled_as_after_a_failure(samples, autoencoder):
    return autoencoder.decode_tiled(samples["samples"])


@custom_node
def marked_as_fused(autoencoder):
    """Marks the VAE as fused, as newer ComfyUI versions do for Flux 2's VAE."""
    clone = copy.copy(autoencoder)
    decoder = shallow(clone.first_stage_model.decoder, fused_norm=True)
    clone.first_stage_model = shallow(clone.first_stage_model)
    clone.first_stage_model._modules = clone.first_stage_model._modules | {"decoder": decoder}
    return clone


@pytest.mark.parametrize("served", [True, False])
def test_a_vae_that_comfyui_fuses_on_this_device_is_left_alone(rig, monkeypatch, served):
    from comfy.ldm.modules.diffusionmodules import model

    monkeypatch.setattr(model, "fused_norm_served", lambda device, dtype: served, raising=False)
    workflow = decoded(latent("a"), node.VaeSpeedup(vae=marked_as_fused(vae_in("float32"))))
    (run,) = rig.follows(workflow, dtype=torch.float32, in_graphs=not served)
    assert ("runs as stock because ComfyUI already runs this VAE on fused kernels" in run.statuses[0]) == served
    rig.follows(decoded(latent("a")), dtype=vae_dtype())


@custom_node
def seamless(autoencoder):
    """Changes the VAE as seamless-tiling packs do."""
    clone = copy.deepcopy(autoencoder)
    for module in clone.first_stage_model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.padding_mode = "circular"
    return clone


@custom_node
def with_inverting_decoder(autoencoder, samples):
    """Replaces the decoder's forward, as Tiled VAE does."""
    decoder = autoencoder.first_stage_model.decoder
    forward = decoder.forward
    decoder.forward = lambda z: -forward(z)
    try:
        return autoencoder.decode(samples["samples"])
    finally:
        del decoder.forward


def test_a_replaced_decoder_forward_is_used(rig):
    plain = decoded(latent("a"))
    _, run, after = rig.follows(
        plain, with_inverting_decoder(vae(), latent("a")), plain, dtype=vae_dtype(), in_graphs=False
    )
    assert list(run.vae.fallbacks.values()) == [{"decoder"}] and "decoder.mid.block_1" in run.vae.replayed
    after.assert_all_in_graphs(rig.engine)


def test_a_changed_copy_of_the_vae_leaves_the_original_alone(rig):
    if has_dynamic_vram():
        pytest.skip("the comparison would have to copy a dynamically loaded VAE")
    plain = decoded(latent("a"))
    rig.follows(plain, decoded(latent("a"), seamless(vae())), plain, dtype=vae_dtype())


@custom_node
def video_vae():
    """Builds a HunyuanVideo-style VAE, whose blocks carry frames between chunks in list arguments."""
    from comfy.ldm.models.autoencoder import AutoencoderKL

    config = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 32}
    config |= {"ch_mult": [1, 1, 1, 1], "num_res_blocks": 1, "attn_resolutions": [], "conv3d": True, "time_compress": 4}
    autoencoder, build = copy.copy(checkpoint_vae()), partial(AutoencoderKL, ddconfig=config, embed_dim=4)
    with eager_layers():
        autoencoder.first_stage_model = build().eval().requires_grad_(False)
    autoencoder.first_stage_model.load_state_dict(weights_for(build))
    autoencoder.first_stage_model.to(autoencoder.device, autoencoder.vae_dtype)
    return autoencoder


@custom_node
def frames(autoencoder, seed):
    latents = draw(seed, 4 * 5 * 2 * 2).mul(20).view(1, 4, 5, 2, 2)
    return autoencoder.first_stage_model.decode(latents.to(autoencoder.device, autoencoder.vae_dtype))


def test_a_vae_whose_blocks_edit_their_arguments(rig):
    workflows = [frames(node.VaeSpeedup(vae=video_vae()), seed) for seed in "ab"]
    assert all(run.vae.replays for run in rig.follows(*workflows, dtype=vae_dtype(), in_graphs=False))
