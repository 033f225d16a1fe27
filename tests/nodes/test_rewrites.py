"""The rewrites behind "Speed up every workflow", `run --accelerate` and "Measure against stock"."""

import copy
import json
import shutil

import pytest
from PIL import Image

from onediff_comfy.host.page import measurement, prompts
from onediff_comfy.runner.cli import main, run
from onediff_comfy.runner.locate import PACK, has_gpu
from support.engines import make_cuda_runnable

PACKS = {
    "PipeLoader": ["PIPE", ["a", "list"], "MODEL"],
    "PipeSampler": ["PIPE", "IMAGE"],
    "SaveAndHandOn": ["IMAGE"],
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


def test_each_loader_gets_one_node_and_all_that_used_it_are_rewired(outputs):
    prompt = {
        "1": node("CheckpointLoaderSimple"),
        "7:2": node("PipeLoader"),
        "lora": node("LoraLoader", model=["1", 0], clip=["1", 1]),
        "net": node("DiffControlNetLoader", model=["1", 0]),
        "merge": node("ModelMergeSimple", model1=["lora", 0], model2=["7:2", 2]),
        "odd": node("Unknown", net=["net", 0], choice=["7:2", 1], gone=["9", 0], slot=["1", 9], size=[2, 3]),
    }
    before, fast = copy.deepcopy(prompt), prompts.with_speedups(prompt, outputs)
    added = {key: (value["class_type"], *prompts.links(value)) for key, value in fast.items() if key not in prompt}
    assert added == {
        "1.onediff0": ("ModelSpeedup", ["1", 0]),
        "7:2.onediff2": ("ModelSpeedup", ["7:2", 2]),
        "net.onediff0": ("ControlnetSpeedup", ["net", 0]),
    }
    assert fast["lora"]["inputs"] == {"model": ["1.onediff0", 0], "clip": ["1", 1]}
    assert fast["merge"]["inputs"] == {"model1": ["lora", 0], "model2": ["7:2.onediff2", 0]}
    assert prompt == before == prompts.without_added(fast)


def test_a_bypassed_node_in_a_subgraph_counts_as_one_of_ours():
    workflow = {"nodes": [{"type": "uuid"}], "definitions": {"subgraphs": [{"nodes": [{"type": "VaeSpeedup"}]}]}}
    assert prompts.has_nodes({}, workflow, {"VaeSpeedup"}) and not prompts.has_nodes({}, workflow, {"ModelSpeedup"})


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
    requests = measurement.plan(prompt, outputs, ["ModelSpeedup"], ["SaveAndHandOn", "CheckpointSave"])
    executed = [prompts.ancestry(r["prompt"], r["partial_execution_targets"]) for r in requests]
    ours = {"load", "fast", "pipe", "sample", "save.onediff_result0"}
    assert executed == [ours, ours, ours - {"fast"}, ours - {"fast"}]
    assert len({json.dumps(request["prompt"]["sample"]) for request in requests}) == 4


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
