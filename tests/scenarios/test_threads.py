"""A node that calls one model from several threads at once."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from onediff_comfy.deploy.model import turns
from support.adapters import draw
from support.rig import has_dynamic_vram, vae_dtype
from support.third_party import resident
from support.transformers import IN_FP32, drawn_by, prompt_for, transformer
from support.workflows import FAST, checkpoint, custom_node, decoded, node, picture


@pytest.fixture(autouse=True)
def eager_to_switch():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def _side_by_side(*functions):
    @torch.inference_mode()
    def repeat(number):
        x = 8 * draw(str(number), 1, 16, 4, 4 + 2 * number)
        return torch.cat([functions[number](x).flatten().cpu() for _ in range(6)])

    with ThreadPoolExecutor(len(functions)) as pool:
        return torch.cat(list(pool.map(repeat, range(len(functions)))))


@custom_node
def decoded_in_threads(vae):
    import comfy.model_management as manager

    manager.load_models_gpu([vae.patcher])

    def decode(x):
        return vae.first_stage_model.decode(x[:, :4].to(vae.device, vae.vae_dtype))

    return _side_by_side(decode, decode)


@custom_node
def denoised_in_threads(model, prompt, second_is_stock):
    import comfy.model_management as manager

    manager.load_models_gpu([model])
    model.pre_run()
    ((words, extras),), device = prompt, model.load_device
    conds = {"c_crossattn": words, "y": extras["pooled_output"], "guidance": torch.tensor([3.0])}
    conds = {name: tensor.to(device) for name, tensor in conds.items()}

    def denoiser(wrappers):
        sigma = torch.tensor([0.5], device=device)
        return lambda x: model.model.apply_model(
            x.to(device), sigma, **conds, transformer_options={"wrappers": wrappers}
        )

    try:
        return _side_by_side(denoiser(model.wrappers), denoiser({} if second_is_stock else model.wrappers))
    finally:
        model.cleanup()


@pytest.mark.every_engine
def test_two_threads_decode_with_one_vae(rig):
    workflow = decoded_in_threads(node.VaeSpeedup(vae=checkpoint()[2]))
    if has_dynamic_vram():  # Stock's own uploads are not safe in threads.
        rig.stock(node.VAEDecode(samples=picture(), vae=checkpoint()[2]), fresh=True)
    (run,) = rig.follows(workflow, dtype=vae_dtype(), in_graphs=False)
    assert run.vae.calls == 12 and run.vae.replays and not run.vae.reasons
    rig.follows(decoded(picture()), dtype=vae_dtype())


@pytest.mark.parametrize("second_is_stock", [False, True], ids=["both sped up", "one as stock"])
def test_two_threads_call_one_transformer(rig, second_is_stock):
    model = FAST(IN_FP32(resident(transformer("flux"))))
    (run,) = rig.follows(denoised_in_threads(model, prompt_for("flux"), second_is_stock))
    assert run.unet.calls == (6 if second_is_stock else 12)
    rig.follows(drawn_by("flux", resident, IN_FP32, FAST))


@custom_node
def waiting_for_a_decode(model, vae):
    def apply_model(executor, *args, **kwargs):
        latent = torch.ones(1, 4, 4, 4, device=vae.device, dtype=vae.vae_dtype)
        thread = threading.Thread(target=torch.inference_mode()(vae.first_stage_model.decode), args=[latent])
        thread.start()
        thread.join()
        return executor(*args, **kwargs)

    clone = model.clone()
    clone.add_wrapper("apply_model", apply_model)
    clone.set_additional_models("vae", [vae.patcher])
    return clone


def test_a_call_that_waits_for_another_threads_call_ends(rig, monkeypatch):
    monkeypatch.setattr(turns, "_LOCK_TIMEOUT", 0.01)
    vae = node.VaeSpeedup(vae=checkpoint()[2])
    workflow = drawn_by("flux", IN_FP32, FAST, lambda model: waiting_for_a_decode(model, vae))
    (run,) = rig.follows(workflow, in_graphs=False)
    assert run.unet.replays and list(run.vae.fallbacks) == ["another thread kept the engine busy"]
