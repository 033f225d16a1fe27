"""Tests the nodes Show Image Difference and Compare Model Weights."""

import numpy
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from onediff_comfy.nodes.similarity import ssim
from onediff_comfy.runner.errors import RunnerError


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def image_diff(color, width=16, **widgets):
    return {
        "a": node("EmptyImage", width=16, height=16, batch_size=2, color=0x808080),
        "b": node("EmptyImage", width=width, height=16, batch_size=2, color=color),
        "diff": node("ShowImageDiff", images1=["a", 0], images2=["b", 0], **widgets),
    }


def test_ssim_matches_scikit_image():
    first = torch.linspace(0, 1, 16 * 20 * 3).reshape(16, 20, 3)
    second = (first * 40).sin().abs() * 0.2 + first * 0.8
    # From structural_similarity(first, second, channel_axis=2, data_range=1) in scikit-image 0.25.
    assert ssim(first, second) == pytest.approx(0.850967, abs=1e-6)


@pytest.mark.parametrize("side", [1, 3, 9])
def test_a_picture_of_any_size_equals_itself(side):
    picture = torch.linspace(0, 1, side * side * 3).reshape(side, side, 3)
    assert ssim(picture, picture) == pytest.approx(1)


@pytest.mark.parametrize(
    ("color", "widgets", "line", "pixel"),
    [
        (0x808080, {}, "SSIM 1.0000, largest difference 0.0 of 255.", (0, 0, 0)),
        (0x008080, {"raise_if_diff": "disable"}, "SSIM 0.6668, largest difference 128.0 of 255.", (128, 0, 0)),
        (0x008080, {"ssim_threshold": " 0,5"}, "SSIM 0.6668", (128, 0, 0)),
        (
            0x008080,
            {"ssim_threshold": "1e-4", "raise_if_diff": "1e-4", "image_id": "enable"},
            "old onediff",
            (128, 0, 0),
        ),
    ],
)
def test_image_difference(comfyui, color, widgets, line, pixel):
    result = comfyui.run(image_diff(color, **widgets))
    assert line in result.statuses["diff"]
    assert len(result.images) == 2
    with Image.open(result.images[0]) as image:
        assert (numpy.array(image) == pixel).all()


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (image_diff(0x008080), "The pictures differ: SSIM 0.6668.*threshold is 0.9"),
        (image_diff(0, width=24), "2 of 16x16.* against 2 of 24x16"),
        (image_diff(0, ssim_threshold="high"), "ssim_threshold should be a number.*'high'"),
        (image_diff(0, ssim_threshold="90"), "from -1 to 1"),
    ],
)
def test_image_difference_fails_with_the_cause(comfyui, prompt, message):
    with pytest.raises(RunnerError, match=message):
        comfyui.run(prompt)


@pytest.mark.parametrize(
    ("other", "check", "line"),
    [
        (node("ModelSpeedup", model=["a", 0]), "enable", "weights are equal"),
        (node("CheckpointLoaderSimple", ckpt_name="tiny_sdxl_b.safetensors"), "enable", "weights differ"),
        (node("CheckpointLoaderSimple", ckpt_name="tiny_sd15.safetensors"), "enable", "different architectures"),
        (node("ModelSpeedup", model=["a", 0]), "disable", "Not compared"),
        (
            node("LoraLoaderModelOnly", model=["a", 0], lora_name="one_bias.safetensors", strength_model=0.25),
            "enable",
            "weights differ, by up to 0.25 in diffusion_model.out.2.bias",
        ),
    ],
)
def test_model_comparison(comfyui, other, check, line):
    save_file({"diffusion_model.out.2.diff_b": torch.ones(4)}, comfyui.models / "loras/one_bias.safetensors")
    prompt = {
        "a": node("CheckpointLoaderSimple", ckpt_name="tiny_sdxl.safetensors"),
        "b": other,
        "compare": node("CompareModel", torch_model=["a", 0], oneflow_model=["b", 0], check=check),
    }
    assert line in comfyui.run(prompt).statuses["compare"]
