import pytest
import torch

from onediff_comfy.runner.compare import compare, relative_error, without_nodes
from onediff_comfy.runner.errors import RunnerError


def test_removing_our_nodes_gives_the_stock_workflow(comfyui, prompt):
    ours = comfyui.prompt(prompt)
    ours["checkpoint"]["class_type"] = "OneDiffCheckpointLoaderSimple"
    ours["checkpoint"]["inputs"].update(vae_speedup="enable", engine="auto")
    ours["controlnet"]["class_type"] = "OneDiffControlNetLoader"
    ours["once"] = {"class_type": "ModelSpeedup", "inputs": {"model": ["checkpoint", 0]}}
    ours["twice"] = {"class_type": "ModelSpeedup", "inputs": {"model": ["once", 0]}}
    ours["vae"] = {"class_type": "VaeSpeedup", "inputs": {"vae": ["checkpoint", 2]}}
    ours["sampler"]["inputs"]["model"] = ["twice", 0]
    ours["decode"]["inputs"]["vae"] = ["vae", 0]

    assert without_nodes(ours, comfyui.our_nodes, comfyui.object_info()) == prompt


def test_a_node_that_changes_the_picture_shows_as_an_error(comfyui, prompt, monkeypatch):
    prompt["rescale"] = {"class_type": "RescaleCFG", "inputs": {"model": ["checkpoint", 0], "multiplier": 0.7}}
    prompt["sampler"]["inputs"]["model"] = ["rescale", 0]
    monkeypatch.setattr(comfyui, "our_nodes", {"RescaleCFG"})
    assert compare(comfyui, prompt).error > 0.01


def test_latents_are_paired_by_node(comfyui, prompt):
    other = {"class_type": "KSampler", "inputs": prompt["sampler"]["inputs"] | {"seed": 2}}
    sink = {"samples": ["other", 0], "model": ["checkpoint", 0], "filename_prefix": "unet"}
    assert (
        compare(comfyui, {"other": other, "sink": {"class_type": "ModelGraphSaver", "inputs": sink}} | prompt).error
        == 0
    )


def test_compare_requires_a_sampler(comfyui, prompt):
    prompt["decode"]["inputs"]["samples"] = ["empty", 0]
    with pytest.raises(RunnerError, match="nothing to compare"):
        compare(comfyui, prompt)


def test_relative_error_of_nan_is_infinite():
    assert relative_error(torch.tensor([float("nan")]), torch.ones(1)) == float("inf")


class Detailer:
    """Imitates a detailer, which samples internally and returns an image."""

    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "detail"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "text": ("CONDITIONING",), "vae": ("VAE",)}}

    def detail(self, model, text, vae):
        import comfy.sample

        noise = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
        return (vae.decode(comfy.sample.sample(model, noise, 2, 7.0, "euler", "normal", text, text, noise * 0)),)


@pytest.mark.parametrize("ours", [set(), {"FreeU_V2"}])
def test_a_detailer_is_compared_and_timed(comfyui, prompt, monkeypatch, ours):
    comfyui.add_nodes({"Detailer": Detailer})
    monkeypatch.setattr(comfyui, "our_nodes", ours)
    prompt["freeu"] = {"class_type": "FreeU_V2", "inputs": dict(model=["checkpoint", 0], b1=2, b2=2, s1=0.2, s2=0.2)}
    inputs = {"model": ["freeu", 0], "text": ["positive", 0], "vae": ["checkpoint", 2]}
    prompt["decode"] = {"class_type": "Detailer", "inputs": inputs}

    comparison = compare(comfyui, prompt)

    assert list(comparison.ours.samples) == ["decode"] and comparison.step_ratio > 0
    assert comparison.error > 0.01 if ours else comparison.error == 0
