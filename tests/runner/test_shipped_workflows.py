import importlib.util

import pytest

from onediff_comfy.runner.cli.substitute import substitute
from onediff_comfy.runner.compare import relative_error, without_nodes
from onediff_comfy.runner.locate import PACK, has_gpu
from support import adapters

# Each shipped SDXL workflow, and each as it was saved in format version 1 where that differs.
FILES = [*sorted(PACK.glob("tests/interface/version_1/*.ui.json")), *sorted(PACK.glob("workflows/sdxl*.json"))]
WORKFLOWS = list({path.read_bytes(): path for path in FILES}.values())


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_a_shipped_workflow_gives_the_stock_latent(comfyui, path):
    comfyui.free_memory()
    adapters.write_all(comfyui)
    prompt = comfyui.prompt(path)
    substitute(prompt, "tiny", (), comfyui.temp)
    for node in prompt.values():
        small = {"steps": 2, "width": 128, "height": 128, "lora_name": "a.safetensors"}
        node["inputs"].update({name: value for name, value in small.items() if name in node["inputs"]})
        if "cache_interval" in node["inputs"]:
            node["inputs"]["cache_interval"] = 1  # DeepCache is lossy at any other interval.

    ours = comfyui.run(prompt)
    stock = comfyui.run(without_nodes(prompt, comfyui.our_nodes, comfyui.object_info()))

    assert ours.images and ours.latents and not stock.reports
    for latent, reference in zip(ours.latents, stock.latents, strict=True):
        assert relative_error(latent, reference) < (5e-2 if has_gpu() else 1e-4)  # A GPU computes in fp16.
    if has_gpu() or importlib.util.find_spec("oneflow"):
        assert ours.reports and all(report.in_graphs == report.blocks > 0 for report in ours.reports)
    else:
        assert ours.statuses and ours.reports and all(report.engine == "stock" for report in ours.reports)
