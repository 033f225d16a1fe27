import pytest
import torch

from onediff_comfy.runner.compare import compare, relative_error, without_nodes
from onediff_comfy.runner.errors import RunnerError


def test_taking_our_nodes_out_gives_the_stock_workflow(comfyui, prompt):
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


def test_there_must_be_a_sampler(comfyui, prompt):
    prompt["decode"]["inputs"]["samples"] = ["empty", 0]
    with pytest.raises(RunnerError, match="nothing to compare"):
        compare(comfyui, prompt)


def test_nan_cannot_pass_for_a_small_error():
    assert relative_error(torch.tensor([float("nan")]), torch.ones(1)) == float("inf")
