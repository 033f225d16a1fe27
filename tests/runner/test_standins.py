import logging
import math

import pytest

from onediff_comfy.runner import standins
from onediff_comfy.runner.errors import RunnerError


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def latent(comfyui, prompt):
    return comfyui.run(prompt).latents[0]


@pytest.mark.parametrize(
    "family, host_class",
    [
        ("sdxl", "SDXL"),
        ("sdxl_inpaint", "SDXL"),
        ("ssd1b", "SDXL"),
        ("refiner", "SDXLRefiner"),
        ("sd15", "BaseModel"),
        ("sd15_inpaint", "BaseModel"),
        ("sd2", "BaseModel"),
    ],
)
def test_family_loads_without_missing_weights_and_samples(comfyui, prompt, caplog, family, host_class):
    comfyui.free_memory()
    prompt["checkpoint"]["inputs"]["ckpt_name"] = f"tiny_{family}.safetensors"
    prompt["controlnet"]["inputs"]["control_net_name"] = (
        f"tiny_{family.removesuffix('_inpaint')}_controlnet.safetensors"
    )

    result = comfyui.run(prompt)

    assert type(result.output("checkpoint").model).__name__ == host_class
    assert result.latents[0].isfinite().all() and result.output("decode").std() > 0.01
    assert not warnings_in(caplog)  # The loaders warn of missing weights, and the UNet of residuals that do not fit.


def test_svd_samples_frames(comfyui, caplog):
    import comfy.sample
    import comfy.sd
    import torch

    model, _, vae, _ = comfy.sd.load_checkpoint_guess_config(str(comfyui.stand_in("tiny_svd.safetensors")))
    noise = torch.randn(3, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    cond = [[torch.ones(1, 1, 32), {"concat_latent_image": noise[:1]}]]
    with torch.inference_mode():
        frames = comfy.sample.sample(model, noise, 2, 2.0, "euler", "karras", cond, cond, torch.zeros_like(noise))
        assert vae.decode(frames).shape == (3, 64, 64, 3)
    assert type(model.model).__name__ == "SVD_img2vid" and frames.isfinite().all() and not warnings_in(caplog)


@pytest.mark.parametrize(
    "node, name, value",
    [
        ("checkpoint", "ckpt_name", "tiny_sdxl_b.safetensors"),
        ("controlnet", "control_net_name", "tiny_controlnet_b.safetensors"),
        ("positive", "text", "a tree"),
        ("apply", "strength", 0.5),
        ("apply", "image", ["blank", 0]),
    ],
)
def test_every_input_affects_the_latent(comfyui, prompt, node, name, value):
    prompt["blank"] = {"class_type": "EmptyImage", "inputs": {"width": 64, "height": 64, "batch_size": 1, "color": 0}}
    before = latent(comfyui, prompt)
    prompt[node]["inputs"][name] = value
    assert (latent(comfyui, prompt) - before).norm() > 0.01 * before.norm()


@pytest.mark.parametrize(
    "name, prefix, parameters",
    [
        ("full_sdxl", "model.", 2_567_463_684),
        ("full_sdxl", "first_stage_model.", 83_653_863),
        ("full_controlnet", "", 1_251_014_160),
        ("full_sd15", "model.", 859_520_964),
        ("full_sd2", "model.", 865_910_724),
    ],
)
def test_full_size_stand_in_has_the_real_parameter_count(comfyui, name, prefix, parameters):
    from onediff_comfy.runner.standins.weights import shapes_of

    shapes = shapes_of(standins.parse(f"{name}.safetensors"))
    assert sum(math.prod(shape) for key, shape in shapes.items() if key.startswith(prefix)) == parameters


@pytest.mark.parametrize("family", ["sdxl", "ssd1b", "refiner", "sd15", "sd2", "svd"])
def test_real_file_of_the_same_shape_is_not_detected_as_a_stand_in(comfyui, family):
    import comfy.model_detection
    import comfy.supported_models
    import torch

    from onediff_comfy.runner.standins.weights import shapes_of

    stand_in = standins.parse(f"full_{family}.safetensors")
    weights = {key: torch.empty(shape, device="meta") for key, shape in shapes_of(stand_in).items()}
    stock = getattr(comfy.supported_models, stand_in.architecture.family)

    assert type(comfy.model_detection.model_config_from_unet(weights, "model.diffusion_model.")).__base__ is stock
    del weights["stand_in"]
    assert type(comfy.model_detection.model_config_from_unet(weights, "model.diffusion_model.")) is stock


@pytest.fixture
def empty_cache(comfyui, monkeypatch, tmp_path):
    import folder_paths

    monkeypatch.setenv("ONEDIFF_COMFY_CACHE", str(tmp_path))
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "controlnet", ([], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})


def test_stand_in_from_another_comfyui_version_is_regenerated(comfyui, empty_cache, monkeypatch):
    inode = comfyui.stand_in("tiny_controlnet.safetensors").stat().st_ino
    monkeypatch.setattr("comfyui_version.__version__", "0.0.1")
    assert comfyui.stand_in("tiny_controlnet.safetensors").stat().st_ino != inode


@pytest.mark.parametrize("damage", ["truncate", "overwrite", "delete"])
def test_damaged_stand_in_is_regenerated_identically(comfyui, empty_cache, damage):
    path = comfyui.stand_in("tiny_controlnet.safetensors")
    whole, inode = path.read_bytes(), path.stat().st_ino
    assert comfyui.stand_in(path.name).stat().st_ino == inode

    if damage == "delete":
        path.unlink()
    else:
        path.write_bytes(whole[:1000] if damage == "truncate" else whole[:-2] + b"\xff\xff")

    assert comfyui.stand_in(path.name).read_bytes() == whole


def test_dynamic_vram_changes_no_shape(comfyui, monkeypatch):
    from onediff_comfy.runner.standins.weights import shapes_of

    memory = pytest.importorskip("comfy.memory_management", reason="this ComfyUI has no dynamic VRAM")
    stand_in = standins.parse("tiny_sdxl.safetensors")
    monkeypatch.setattr(memory, "aimdo_enabled", False)
    plain = shapes_of(stand_in)
    monkeypatch.setattr(memory, "aimdo_enabled", True)
    assert shapes_of(stand_in) == plain


def test_an_unknown_name_is_refused(comfyui):
    with pytest.raises(RunnerError, match="not the name of a stand-in"):
        comfyui.stand_in("tiny_wan.safetensors")
