"""Pins the node interface that saved workflows depend on, and checks each node's help."""

import pytest

from onediff_comfy.host.page.plan import END
from onediff_comfy.host.switch.rewrite import NODE
from onediff_comfy.runner.locate import PACK
from onediff_comfy.runner.workflow.widgets import declared_inputs

DEEP_CACHE = "cache_interval cache_layer_id cache_block_id start_step end_step"
# Inputs in onediff's order, then outputs.
INTERFACE = {
    "ModelSpeedup": "model custom_booster inplace engine > MODEL",
    "UpscaleModelSpeedup": "upscale_model engine > UPSCALE_MODEL",
    "VaeSpeedup": "vae custom_booster inplace engine > VAE",
    "ControlnetSpeedup": "control_net inplace custom_booster engine > CONTROL_NET",
    "OneDiffCheckpointLoaderSimple": "ckpt_name vae_speedup custom_booster engine > MODEL CLIP VAE",
    "OneDiffControlNetLoader": "control_net_name custom_booster engine > CONTROL_NET",
    "OneDiffModelBooster": "quantization_booster deepcache_booster torchcompile_booster > CUSTOM_BOOSTER",
    "OneFlowDeepcacheBooster": f"{DEEP_CACHE} > DeepCacheBooster",
    "OneDiffOnlineQuantizationBooster": "quantized_conv_percentage quantized_linear_percentage"
    " conv_compute_density_threshold linear_compute_density_threshold > QuantizationBooster",
    "CompareModel": "torch_model oneflow_model check >",
    "ShowImageDiff": "images1 images2 ssim_threshold raise_if_diff image_id >",
}
DEPRECATED = {
    "OneDiffTorchCompileBooster": "fullgraph dynamic backend mode disable docs_link > TorchCompileBooster",
    "OneDiffNexfortBooster": "fullgraph dynamic mode docs_link > TorchCompileBooster",
    "ModuleDeepCacheSpeedup": f"model static_mode {DEEP_CACHE} engine > MODEL",
    "OneDiffDeepCacheCheckpointLoaderSimple": f"ckpt_name vae_speedup static_mode {DEEP_CACHE} engine > MODEL CLIP VAE",
    "SVDSpeedup": "model inplace cache_name custom_booster engine > MODEL",
    "ControlNetSpeedup": "control_net static_mode engine > CONTROL_NET",
    "BatchSizePatcher": "model latent_image > MODEL",
    "ResolutionSpeedupChecker": "samples > LATENT",
    "ModelGraphLoader": "model graph > MODEL",
    "VaeGraphLoader": "vae graph > VAE",
    "ControlNetGraphLoader": "control_net graph > CONTROL_NET",
    "ModelGraphSaver": "samples model filename_prefix >",
    "VaeGraphSaver": "images vae filename_prefix >",
    "ControlNetGraphSaver": "samples control_net filename_prefix >",
}
EVERY = INTERFACE | DEPRECATED
HELP = PACK / "web/docs"


@pytest.fixture(scope="module")
def ours(comfyui):
    return {name: info for name, info in comfyui.object_info().items() if name in comfyui.our_nodes - {NODE, END}}


def help_page(name):
    """Returns a node's help page, which is in a folder if its name differs from another's only in case."""
    folder = [path for path in HELP.iterdir() if path.name == name]
    return folder[0] / "en.md" if folder else HELP / f"{name}.md"


def test_ids(ours):
    assert set(ours) == set(EVERY)
    assert {name for name, info in ours.items() if info.get("deprecated")} == set(DEPRECATED)
    assert len({info["display_name"] for info in ours.values()}) == len(ours)


@pytest.mark.parametrize("name", EVERY)
def test_interface(ours, name):
    info = ours[name]
    assert " ".join([*(item.name for item in declared_inputs(info)), ">", *info["output"]]) == EVERY[name]
    assert info["output_node"] == (not info["output"])


@pytest.mark.parametrize("name", EVERY)
def test_description_tooltips_and_help(ours, name):
    info, page = ours[name], help_page(name).read_text("utf-8")
    assert info["description"].endswith(".")
    assert all(item.options["tooltip"].endswith(".") for item in declared_inputs(info))
    assert len(info.get("output_tooltips", ())) == len(info["output"])
    assert page.startswith("# ")
    assert f"`{name}`" in (PACK / "docs/migration.md").read_text("utf-8")
    if name in INTERFACE:
        assert all(f"`{item.name}`" in page for item in declared_inputs(info))
        assert f"`{name}`" in (PACK / "docs/nodes.md").read_text("utf-8")
    if "deepcache" in name.lower() or "Quantization" in name:
        assert "lossy" in info["display_name"]
        assert "has not been measured" in info["description"] and "has not been measured" in page


def test_no_stray_help_page_and_none_that_would_collide_on_windows():
    pages = set(HELP.rglob("*.md"))
    assert pages == {help_page(name) for name in [*EVERY, NODE, END]}
    assert len({str(page).lower() for page in pages}) == len(pages)
