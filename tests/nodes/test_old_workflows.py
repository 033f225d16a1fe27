"""Tests workflows in the forms that onediff's releases saved."""

import pytest

from onediff_comfy.host.settings import Boosters, DeepCache, Quantization
from onediff_comfy.runner.compare import relative_error, without_nodes
from onediff_comfy.runner.errors import RunnerError
from onediff_comfy.runner.locate import has_gpu

CHECKPOINT = "tiny_sdxl.safetensors"


@pytest.fixture
def old(comfyui):
    """Returns a function that builds a node from widget values saved as a bare list."""

    def old(class_type, values, **links):
        node = comfyui.prompt({"nodes": [{"id": 1, "type": class_type, "widgets_values": values}]})["1"]
        node["inputs"].update(links)
        return node

    return old


@pytest.fixture
def workflow(old):
    """A workflow that samples with the nodes `model`, `control_net` and `vae`, which a test may replace."""
    return {
        "checkpoint": old("CheckpointLoaderSimple", [CHECKPOINT]),
        "loader": old("ControlNetLoader", ["tiny_controlnet.safetensors"]),
        "model": old("ModelGraphLoader", ["unet/gone.graph"], model=["checkpoint", 0]),
        "control_net": old("ControlNetGraphLoader", ["gone.graph"], control_net=["loader", 0]),
        "vae": old("VaeGraphLoader", [None], vae=["checkpoint", 2]),
        "text": old("CLIPTextEncode", ["a house"], clip=["checkpoint", 1]),
        "hint": old("LoadImage", ["edges.png"]),
        "apply": old(
            "ControlNetApply", [], conditioning=["text", 0], control_net=["control_net", 0], image=["hint", 0]
        ),
        "empty": old("EmptyLatentImage", [64, 64, 1]),
        "sampler": old(
            "KSampler",
            [1, "fixed", 3, 7, "euler", "normal", 1],
            model=["model", 0],
            positive=["apply", 0],
            negative=["text", 0],
            latent_image=["empty", 0],
        ),
        "decode": old("VAEDecode", [], samples=["sampler", 0], vae=["vae", 0]),
        "preview": old("PreviewImage", [], images=["decode", 0]),
    }


def assert_stock_latent(comfyui, result):
    stock = comfyui.run(without_nodes(result.prompt, comfyui.our_nodes, comfyui.object_info()))
    assert relative_error(result.latents[0], stock.latents[0]) < (5e-2 if has_gpu() else 1e-4)


def test_obsolete_nodes_pass_their_inputs_through_and_say_so(comfyui, old, workflow):
    workflow |= {
        "batch": old("BatchSizePatcher", [], model=["model", 0], latent_image=["empty", 0]),
        "size": old("ResolutionSpeedupChecker", [], samples=["sampler", 0]),
        "save model": old("ModelGraphSaver", ["unet"], samples=["size", 0], model=["batch", 0]),
        "save vae": old("VaeGraphSaver", ["vae"], images=["decode", 0], vae=["vae", 0]),
        "save net": old("ControlNetGraphSaver", ["net"], samples=["size", 0], control_net=["control_net", 0]),
    }
    comfyui.free_memory()  # A node that is served from the cache says nothing.
    files = set(comfyui.outputs.rglob("*"))
    result = comfyui.run(workflow)
    assert result.output("batch") is result.output("checkpoint")
    assert result.output("vae") is result.output("checkpoint", 2)
    assert result.output("control_net") is result.output("loader")
    assert result.output("size") is result.output("sampler")
    assert all("speeds nothing up" in result.statuses[name] for name in ("model", "control_net", "vae"))
    assert all(
        "Does nothing" in result.statuses[name] for name in ("batch", "size", "save model", "save vae", "save net")
    )
    assert set(comfyui.outputs.rglob("*")) == files


@pytest.mark.parametrize(
    ("model", "control_net", "vae"),
    [
        (("ModelSpeedup", ["enable"]), ("ControlNetSpeedup", ["enable"]), ["disable"]),
        (("ModelSpeedup", [False]), ("ControlnetSpeedup", []), []),
        (("SVDSpeedup", ["enable", "svd"]), ("ControlNetSpeedup", [True]), [True]),
    ],
    ids=["0.12", "1.0", "svd"],
)
def test_old_widget_values(comfyui, old, workflow, model, control_net, vae):
    workflow["model"] = old(*model, model=["checkpoint", 0])
    workflow["control_net"] = old(*control_net, control_net=["loader", 0])
    workflow["vae"] = old("VaeSpeedup", vae, vae=["checkpoint", 2])
    result = comfyui.run(workflow)
    assert {report.model for report in result.reports} == {"UNet", "ControlNet", "VAE"}
    assert {"model", "control_net", "vae"} <= set(result.statuses)
    assert_stock_latent(comfyui, result)


def test_api_format_of_release_0_12(comfyui, workflow):
    workflow["model"] = {"class_type": "ModelSpeedup", "inputs": {"model": ["checkpoint", 0], "static_mode": "enable"}}
    assert [report.model for report in comfyui.run(workflow).reports] == ["UNet"]


@pytest.mark.parametrize(
    "booster",
    [
        ("OneDiffTorchCompileBooster", [False, None, "inductor", "max-autotune", False, "a note"]),
        ("OneDiffNexfortBooster", [True, True, "jit:benchmark:low-precision:freezing:cudagraphs", "a note"]),
    ],
    ids=["torch", "nexfort"],
)
def test_compile_boosters_select_our_engine(comfyui, old, workflow, booster):
    workflow["compile"] = old(*booster)
    workflow["boosters"] = old("OneDiffModelBooster", [], torchcompile_booster=["compile", 0])
    workflow["model"] = old("ModelSpeedup", [True], model=["checkpoint", 0], custom_booster=["boosters", 0])
    result = comfyui.run(workflow)
    assert "Does nothing" in result.statuses["compile"]
    assert "No lossy booster" in result.statuses["boosters"]
    assert_stock_latent(comfyui, result)


def test_booster_widgets_reach_the_speed_up_in_order(comfyui, old, workflow):
    workflow["cache"] = old("OneFlowDeepcacheBooster", [2, 1, 0, 10, 900])
    workflow["fp8"] = old("OneDiffOnlineQuantizationBooster", [10, 20, 30, 40])
    workflow["boosters"] = old(
        "OneDiffModelBooster", [], deepcache_booster=["cache", 0], quantization_booster=["fp8", 0]
    )
    workflow["model"] = old("ModelSpeedup", [], model=["checkpoint", 0], custom_booster=["boosters", 0])
    result = comfyui.run(workflow)
    assert result.output("boosters") == Boosters(
        DeepCache(interval=2, layer_id=1, block_id=0, start_step=10, end_step=900),
        Quantization(linear_percentage=20, linear_density=40),
    )
    assert result.statuses["boosters"].startswith("Asks for DeepCache and quantisation (lossy).")
    assert "Quantization is not applied" in result.statuses["model"] or has_gpu()


def test_built_in_deep_cache_equals_the_booster(comfyui, old, workflow):
    values = [2, 0, 1, 0, 1000]
    workflow["cache"] = old("OneFlowDeepcacheBooster", values)
    workflow["boosters"] = old("OneDiffModelBooster", [], deepcache_booster=["cache", 0])
    models = [
        old("ModelSpeedup", [], model=["checkpoint", 0], custom_booster=["boosters", 0]),
        old("ModuleDeepCacheSpeedup", ["enable", *values], model=["checkpoint", 0]),
        old("OneDiffDeepCacheCheckpointLoaderSimple", [CHECKPOINT, "disable", "enable", *values]),
    ]
    booster, *built_in = (comfyui.run(workflow | {"model": model}).latents[0] for model in models)
    for latent in built_in:
        assert relative_error(latent, booster) < (5e-2 if has_gpu() else 1e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["absent.safetensors", "disable", "enable"], "absent.safetensors"),
        ([CHECKPOINT, "disable", "enable", 0], "cache_interval"),
        ([CHECKPOINT, "disable", "enable", 3, 0, 1, 600, 500], r"start_step \(600\) is after its end_step \(500\)"),
    ],
)
def test_inputs_that_are_not_ignored_are_still_validated(comfyui, old, workflow, values, message):
    workflow["model"] = old("OneDiffDeepCacheCheckpointLoaderSimple", values)
    with pytest.raises(RunnerError, match=message):
        comfyui.run(workflow)
