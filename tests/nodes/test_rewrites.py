"""Tests the prompt rewrites behind `run --accelerate` and "Measure against stock"."""

import json
import shutil

import pytest
from PIL import Image

from onediff_comfy.host.page import plan, prompts
from onediff_comfy.runner.cli import main, run
from onediff_comfy.runner.locate import PACK, has_gpu
from support.engines import make_cuda_runnable

PACKS = {
    "PipeLoader": ["PIPE", ["a", "list"], "MODEL"],
    "PipeSampler": ["PIPE", "IMAGE"],
    "SaveAndHandOn": ["IMAGE"],
    "SaveAndName": ["STRING"],
    "Chooser": ["IMAGE"],
}


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


@pytest.fixture(scope="module")
def outputs(comfyui):
    return {name: info["output"] for name, info in comfyui.object_info().items()} | PACKS


@pytest.fixture
def stock(comfyui, outputs):
    ours = {name: outputs[name] for name in comfyui.our_nodes}
    return prompts.without_nodes(comfyui.prompt(PACK / "workflows/sdxl_sag_controlnet.json"), ours)


def test_a_measurement_follows_a_model_through_pipes_and_runs_no_saving_node(outputs):
    prompt = {
        "load": node("CheckpointLoaderSimple"),
        "fast": node("ModelSpeedup", model=["load", 0]),
        "pipe": node("PipeLoader", model=["fast", 0]),
        "sample": node("PipeSampler", pipe=["pipe", 0]),
        "unused": node("PipeSampler", pipe=["pipe", 0]),
        "save": node("SaveAndHandOn", images=["sample", 1]),
        "save model": node("CheckpointSave", model=["fast", 0]),
    }
    requests, notes = plan.plan(prompt, outputs, ["ModelSpeedup"], ["SaveAndHandOn", "CheckpointSave"])
    executed = [prompts.ancestry(r["prompt"], r["partial_execution_targets"]) for r in requests]
    ours = {"load", "fast", "pipe", "sample", "save.onediff_result0"}
    assert executed == [ours, ours, ours - {"fast"}, ours - {"fast"}]
    assert len({json.dumps(request["prompt"]["sample"]) for request in requests}) == 4
    assert notes == []


def test_measurement_bypasses_a_pass_through_save_node_and_names_an_output_node_that_must_run(outputs):
    prompt = {
        "load": node("CheckpointLoaderSimple"),
        "fast": node("VaeSpeedup", vae=["load", 2]),
        "decode": node("VAEDecode", vae=["fast", 0]),
        "save": node("SaveAndHandOn", images=["decode", 0]),
        "choose": node("Chooser", images=["save", 0]),
        "encode": node("VAEEncode", vae=["fast", 0], pixels=["choose", 0]),
        "name": node("SaveAndName", samples=["encode", 0]),
        "show": node("PreviewAny", source=["name", 0]),
    }
    requests, notes = plan.plan(
        prompt, outputs, ["VaeSpeedup"], ["SaveAndHandOn", "SaveAndName", "Chooser", "PreviewAny"]
    )
    for request in requests:
        executed = prompts.ancestry(request["prompt"], request["partial_execution_targets"])
        assert executed & prompt.keys() - {"fast"} == {"load", "decode", "choose", "encode"}
    assert [line.text for line in notes] == ["These output nodes had to run, and may have saved files: Chooser."]


def test_run_accelerate_speeds_up_a_stock_workflow_and_keeps_its_latent(comfyui, stock, monkeypatch, tmp_path, capsys):
    make_cuda_runnable(monkeypatch)
    monkeypatch.setattr(run, "Headless", lambda *args, **kwargs: comfyui)
    (tmp_path / "stock.json").write_text(json.dumps(stock))
    small = [
        f"--set={item}" for item in ("KSampler.steps=2", "EmptyLatentImage.width=64", "EmptyLatentImage.height=64")
    ]
    flags = ["--accelerate", "--engine=cuda", "--stand-ins=tiny", "--compare", "--json", f"--output={tmp_path}"]
    comfyui.free_memory()
    shutil.rmtree(comfyui.outputs)
    comfyui.outputs.mkdir()
    assert main(["run", str(tmp_path / "stock.json"), *flags, *small]) == 0
    report = json.loads(capsys.readouterr().out)
    assert sorted(model["model"] for model in report["reports"]) == ["ControlNet", "UNet", "VAE"]
    assert all(model["replays"] and model["work_in_graphs"] > 0.9 for model in report["reports"])
    assert report["compare"]["error"] < (0.2 if has_gpu() else 1e-4)
    saved = json.loads(Image.open(report["files"][-1]).info["prompt"])
    assert {key: value["class_type"] for key, value in saved.items()} == {k: v["class_type"] for k, v in stock.items()}
    assert {key: prompts.links(value) for key, value in saved.items()} == {
        k: prompts.links(v) for k, v in stock.items()
    }
