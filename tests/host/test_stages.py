"""Tests stage classification, the per-stage time totals, and the wording of a measurement."""

import pytest

from onediff_comfy.deploy.report import Report
from onediff_comfy.host.page import measuring
from onediff_comfy.host.status.stages import Execution, add_up, stage_of

SPED_UP, STOCK = Report("UNet", "cuda", replays=1, build_seconds=2), Report("ControlNet", "stock")


@pytest.mark.parametrize(
    ("class_type", "takes", "file", "gives", "stage"),
    [
        ("CheckpointLoaderSimple", "", "a.safetensors", "MODEL CLIP VAE", "loading"),
        ("LoraLoader", "MODEL CLIP", "a.safetensors", "MODEL CLIP", "loading"),
        ("Efficient Loader", "", "a.ckpt", "MODEL CONDITIONING LATENT", "loading"),
        ("WanVideoModelLoader", "", "a.gguf", "WANVIDEOMODEL", "loading"),
        ("CLIPTextEncode", "CLIP", "", "CONDITIONING", "text_encoding"),
        ("FaceDetailer", "MODEL CLIP VAE IMAGE", "", "IMAGE MASK", "sampling"),
        ("WanVideoSampler", "WANVIDEOMODEL", "", "LATENT", "sampling"),
        ("KSamplerSelect", "", "", "SAMPLER", "other"),
        ("VAEDecode", "VAE LATENT", "", "IMAGE", "decoding"),
        ("VAEEncode", "VAE IMAGE", "", "LATENT", "encoding"),
        ("ImageUpscaleWithModel", "UPSCALE_MODEL IMAGE", "", "IMAGE", "upscaling"),
        ("RIFE VFI", "IMAGE", "rife47.pth", "IMAGE", "other"),
    ],
)
def test_a_nodes_stage_follows_from_its_sockets(comfyui, class_type, takes, file, gives, stage):
    inputs = {kind: ["source", slot] for slot, kind in enumerate(takes.split())} | {"file": file}
    prompt = {"source": {"class_type": "Source"}, "it": {"class_type": class_type, "inputs": inputs}}
    assert stage_of(prompt, "it", {"Source": takes.split(), class_type: gives.split()}) == stage


def test_stages_sum_to_the_run_time_with_separate_entries_for_samplers_and_slow_nodes():
    executions = [
        Execution("checkpoint", "loading", 2, []),
        Execution("base", "sampling", 5, [SPED_UP]),
        Execution("lora", "loading", 1, []),
        Execution("refiner", "sampling", 1, [SPED_UP, STOCK]),
        Execution("loop", "other", 2, []),
        Execution("loop", "other", 2, []),
        Execution("save", "other", 1, []),
    ]
    assert [list(stage.values()) for stage in add_up(executions, 15)] == [
        ["loading", {"checkpoint": 2, "lora": 1}, 3, 0, "not sped up"],
        ["sampling", {"base": 5}, 5, 2, "sped up"],
        ["sampling", {"refiner": 1}, 1, 1, "partly sped up"],
        ["other", {"loop": 4}, 4, 0, "not sped up"],
        ["rest", {"save": 1}, 2, 0, "not sped up"],
    ]


@pytest.mark.parametrize(
    ("ours", "stock", "is_sped_up", "text"),
    [
        (2, 5, True, "Saves 3.0 s a run: 2.50 times as fast."),
        (2.5, 2, True, "Slower than stock by 500 ms a run."),
        (2, 2.05, True, "About as fast as stock."),
        (2, 5, False, "Nothing was sped up, so any difference is noise."),
    ],
)
def test_measurement_reports_the_seconds_saved(ours, stock, is_sped_up, text):
    assert measuring._comparison_line(ours, stock, is_sped_up).text == text
