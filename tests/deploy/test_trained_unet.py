"""Real pictures from a trained UNet, google/ddpm-cifar10-32, through each engine."""

import pytest
import torch

from onediff_comfy.deploy.backends import deploy_module
from support.blocks import DEVICE, DTYPE
from support.engines import ENGINES, make_cuda_runnable

diffusers = pytest.importorskip("diffusers")

STEPS = 8


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download("google/ddpm-cifar10-32", allow_patterns=["*.json", "*.safetensors"], etag_timeout=10)
    except OSError:
        pytest.skip("the DDPM cannot be downloaded")


@torch.inference_mode()
def pictures(folder, dtype, engine=None):
    unet = diffusers.UNet2DModel.from_pretrained(folder).to(DEVICE, dtype)
    unet, scheduler = deploy_module(unet, engine) if engine else unet, diffusers.DDIMScheduler.from_pretrained(folder)
    scheduler.set_timesteps(STEPS)
    x = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    for step in scheduler.timesteps:
        x = scheduler.step(unet(x.to(dtype), step.to(DEVICE)).sample.float(), step, x).prev_sample
    assert not engine or unet.report.replays == STEPS, unet.report.line()
    return x / 2 + 0.5


@pytest.fixture(scope="module")
def stock(folder):
    return pictures(folder, DTYPE)


@pytest.mark.parametrize("engine", ENGINES)
def test_images_match_stock(folder, stock, engine, monkeypatch):
    make_cuda_runnable(monkeypatch)
    ours = pictures(folder, DTYPE, engine)
    assert ours.std() > 0.1 and ours.diff(dim=-1).abs().mean() < ours.std() / 2  # Neither blank nor noise.
    assert -10 * (ours - stock).square().mean().log10() > (45 if DEVICE == "cuda" else 90)
