"""Weights with trained statistics: the real SDXL VAE, and synthetic weights with a few outlier channels."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.rig import distance, tolerance, unet_dtype, vae_dtype
from support.workflows import FAST, custom_node, image, node, picture

_OUTLIER = 100


@pytest.fixture(scope="module")
def trained_vae():
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download("stabilityai/sdxl-vae", "diffusion_pytorch_model.safetensors", etag_timeout=10)
    except OSError:
        pytest.skip("the SDXL VAE cannot be downloaded")


@custom_node
def loaded_vae(path, precision):
    import comfy.sd

    return comfy.sd.VAE(sd=load_file(path), dtype=getattr(torch, precision))


def round_trip(autoencoder, inverted):
    samples = node.VAEEncode(pixels=image((64, 64), inverted=inverted), vae=autoencoder)
    return node.VAEDecode(samples=samples, vae=autoencoder)


def test_a_round_trip_through_the_trained_vae(rig, trained_vae):
    autoencoder = node.VaeSpeedup(vae=loaded_vae(trained_vae, str(vae_dtype()).removeprefix("torch.")))
    workflows = [round_trip(autoencoder, inverted) for inverted in (False, True)]
    *_, replayed = rig.follows(*workflows, dtype=vae_dtype())
    assert replayed.recordings == 0


@pytest.fixture(scope="module")
def outliers(stocked_comfyui):
    """Makes two channels of everything that is added to a residual stream a hundred times larger than the rest."""
    folder = stocked_comfyui.models / "diffusion_models"
    weights = load_file(folder / "unet.safetensors")
    for name, weight in weights.items():
        if name.rpartition(".")[0].endswith(("out_layers.3", "to_out.0", "ff.net.2", "proj_in")):
            weight[[3, 17]] *= _OUTLIER
    save_file(weights, folder / "outliers.safetensors")
    return node.UNETLoader(unet_name="outliers.safetensors")


@custom_node
def computing_in(model, precision):
    clone = model.clone()
    clone.set_model_compute_dtype(getattr(torch, precision))
    return clone


@pytest.mark.every_engine
def test_a_few_large_channels_cost_no_more_precision_than_in_stock(rig, outliers):
    """In half precision, one seed's error is between half and twice stock's by chance, so several are summed."""
    wider, stocks_error, error = "float64" if unet_dtype() == torch.float32 else "float32", 0, 0
    for seed in range(1, 3 if unet_dtype() == torch.float32 else 13):
        settings = {"seed": seed, "size": (128 if seed % 2 else 192, 128)}
        workflow = picture(FAST, model=outliers, **settings)
        exact = rig.stock(picture(lambda model: computing_in(model, wider), model=outliers, **settings)).value
        stocks_error, run = stocks_error + distance(rig.stock(workflow).value, exact), rig.ours(workflow)
        run.assert_all_in_graphs(rig.engine)
        error += distance(run.value, exact)
    assert error <= 1.5 * stocks_error + tolerance(torch.float32)
