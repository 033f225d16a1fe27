"""Compares DeepCache with a reference implementation that runs every block of the stock UNet and swaps one tensor."""

import gc
import weakref

import pytest
import torch

from onediff_comfy.deploy import backends
from onediff_comfy.deploy.cycle.block import DeployableBlock
from onediff_comfy.host.models import shortcut
from onediff_comfy.runner.errors import RunnerError
from support.engines import ENGINES, make_cuda_runnable
from support.full_card import leave_no_room

LOSSY = "DeepCache (lossy) runs the whole UNet once in {} steps"
NOT_APPLIED = "DeepCache is not applied"


class Node:
    """A node that edits a clone of a model. Its inputs are integers."""

    RETURN_TYPES, FUNCTION, WIDGETS = ("MODEL",), "run", ()

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), **dict.fromkeys(cls.WIDGETS, ("INT", {}))}}

    def run(self, model, **widgets):
        clone = model.clone()
        self.edit(clone, **widgets)
        return (clone,)


class ReferenceDeepCache(Node):
    """Caches steps `first` to `last`. The nth call of a step reuses the features of the last full step's nth call."""

    WIDGETS = ("interval", "depth", "first", "last", "also_whole")

    def edit(self, model, interval, depth, first, last, also_whole):
        step, call, kept = 0, 0, {}

        def count(args):
            nonlocal step, call
            step, call = step + 1, 0
            return args["denoised"]

        def forward(executor, x, timesteps, context, y, control, options, **kwargs):
            nonlocal call
            call += 1
            reuse = first <= step <= last and (step - first) % interval and step != also_whole

            def swap(h, skip, options):
                if options["block"][1] == len(executor.class_obj.output_blocks) - depth - 1:
                    if reuse:
                        return kept[call].clone(), skip
                    kept[call] = h.clone()
                return h, skip

            patches = options.get("patches", {})
            swapping = {"output_block_patch": [swap, *patches.get("output_block_patch", [])]}
            options = options | {"patches": patches | swapping}
            if reuse:  # SAG's patch is in a skipped block, so its map comes from the last full step.
                options["patches_replace"] = {}
            return executor(x, timesteps, context, y, control, options, **kwargs)

        model.add_wrapper_with_key("diffusion_model", "reference", forward)
        model.set_model_sampler_post_cfg_function(count)


class TwoTiles(Node):
    def edit(self, model):
        def tiled(apply_model, args):
            return torch.cat([apply_model(x, args["timestep"], **args["c"]) for x in args["input"].chunk(2, 3)], 3)

        model.set_model_unet_function_wrapper(tiled)


class ScaleByPlace(Node):
    """Scales activations by block and transformer index, so that wrong indices change the result."""

    def edit(self, model):
        def patch(h, skip, options):
            return h * (1 + options["block"][1] / 10), skip * (1 + options["transformer_index"] / 10)

        model.set_model_output_block_patch(patch)


class AfterMiddle(Node):
    def edit(self, model):
        model.set_model_patch(lambda args: {"h": args["h"]}, "middle_block_after_patch")


@pytest.fixture(autouse=True)
def _nodes(comfyui, monkeypatch):
    make_cuda_runnable(monkeypatch)
    comfyui.add_nodes({node.__name__: node for node in Node.__subclasses__()})


def workflow(tail, patches=(), family="sdxl", control=None, area=False, batch=1, **sampler):
    """Returns a sampling prompt. `tail` and `patches` list model nodes as pairs of class and inputs."""
    nodes = {
        "checkpoint": ("CheckpointLoaderSimple", {"ckpt_name": f"tiny_{family}.safetensors"}),
        "positive": ("CLIPTextEncode", {"text": "a cat", "clip": ["checkpoint", 1]}),
        "negative": ("CLIPTextEncode", {"text": "fog", "clip": ["checkpoint", 1]}),
        "latent": ("EmptyLatentImage", {"width": 128, "height": 128, "batch_size": batch}),
    }
    model, conds = ["checkpoint", 0], {"positive": ["positive", 0], "negative": ["negative", 0]}
    for index, (kind, inputs) in enumerate([*patches, *tail]):
        inputs = {"model": model, **inputs}
        if widgets := inputs.pop("deep_cache", None):
            nodes["cache"] = ("OneFlowDeepcacheBooster", widgets)
            nodes["boosters"] = ("OneDiffModelBooster", {"deepcache_booster": ["cache", 0]})
            inputs["custom_booster"] = ["boosters", 0]
        nodes[f"model{index}"], model = (kind, inputs), [f"model{index}", 0]
    if area:
        box = {"width": 64, "height": 64, "x": 64, "y": 0, "strength": 1.0}
        nodes["area"] = ("ConditioningSetArea", {"conditioning": ["negative", 0], **box})
        nodes["both"] = ("ConditioningCombine", {"conditioning_1": ["positive", 0], "conditioning_2": ["area", 0]})
        conds["positive"] = ["both", 0]
    if control:
        nodes["net"] = ("ControlNetLoader", {"control_net_name": "tiny_controlnet.safetensors"})
        nodes["hint"] = ("EmptyImage", {"width": 64, "height": 64, "batch_size": 1, "color": 5000})
        applied = {"control_net": ["net", 0], "image": ["hint", 0], "strength": 1.0, "start_percent": 0.0}
        nodes["control"] = ("ControlNetApplyAdvanced", {**conds, **applied, "end_percent": control})
        conds = {"positive": ["control", 0], "negative": ["control", 1]}
    sampler = {"seed": 1, "steps": 5, "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple", **sampler}
    nodes["sample"] = ("KSampler", {"model": model, **conds, "latent_image": ["latent", 0], "denoise": 1.0, **sampler})
    nodes["save"] = ("SaveLatent", {"samples": ["sample", 0], "filename_prefix": "deepcache"})
    return {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()}


def ours(engine, interval=3, layer=0, block=1, start=0, end=1000):
    widgets = {"cache_interval": interval, "cache_layer_id": layer, "cache_block_id": block}
    return [("ModelSpeedup", {"engine": engine, "deep_cache": {**widgets, "start_step": start, "end_step": end}})]


def reference(interval=3, depth=2, first=0, last=99, also_whole=-1):
    widgets = {"interval": interval, "depth": depth, "first": first, "last": last, "also_whole": also_whole}
    return [("ReferenceDeepCache", widgets)]


def distance(a, b):
    return float((a.latents[0] - b.latents[0]).norm() / b.latents[0].norm())


def is_single_precision(result):
    return result.output("checkpoint").model_dtype() == torch.float32


def tolerance(result):
    return 2e-4 if is_single_precision(result) else 1e-2


def report_of(result, engine):
    (report,) = result.reports
    assert report.engine == engine and report.replays and not report.fallbacks
    return report


def assert_matches_reference(comfyui, engine, cache=None, expected=None, **setting):
    cache = cache or {}
    found = comfyui.run(workflow(ours(engine, **cache), **setting), resample=True)
    # In half precision, rounding can flip a cell of SAG's mask, so there the reference runs on the same kernels.
    kernels = [] if is_single_precision(found) else [("ModelSpeedup", {"engine": engine})]
    wanted = comfyui.run(workflow([*kernels, *reference(**expected or {})], **setting))
    exact = comfyui.run(workflow([], **setting))
    assert LOSSY.format(cache.get("interval", 3)) in report_of(found, engine).line()
    assert distance(found, wanted) < tolerance(found)
    assert distance(exact, wanted) > 4 * distance(found, wanted)
    assert 0 < report_of(found, engine).reused < report_of(found, engine).calls


def shrink(block, end):
    methods = {"downscale_method": "bicubic", "upscale_method": "bicubic", "downscale_after_skip": True}
    inputs = {"block_number": block, "downscale_factor": 2.0, "start_percent": 0.0, "end_percent": end}
    return "PatchModelAddDownscale", inputs | methods


SAG = ("SelfAttentionGuidance", {"scale": 0.5, "blur_sigma": 2.0})
PAG = ("PerturbedAttentionGuidance", {"scale": 2.0})
FREEU = ("FreeU_V2", {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2})
WINDOWS = {"context_length": 2, "context_overlap": 0, "context_schedule": "standard_static", "context_stride": 1}
WINDOWS |= {"closed_loop": False, "fuse_method": "pyramid", "dim": 0}
# Later versions of ComfyUI ask for these too.
WINDOWS |= dict.fromkeys(("freenoise", "causal_window_fix", "split_conds_to_windows"), False)
WINDOWS |= dict.fromkeys(("latent_retain_index_list", "cond_retain_index_list"), "")

SETTINGS = {
    "plain": {},
    "controlnet": {"control": 1.0},
    "sag and controlnet": {"patches": [SAG], "control": 1.0},
    "pag": {"patches": [PAG]},
    "freeu": {"patches": [FREEU]},
    "block numbers": {"patches": [("ScaleByPlace", {})]},
    "area": {"area": True},
    "tiles": {"patches": [("TwoTiles", {})]},
    # ComfyUI 0.3.75 can window a batch only if it is as long as the list of sigmas.
    "context windows": {"patches": [("ContextWindowsManual", WINDOWS)], "batch": 6},
    "two calls a step": {"sampler_name": "heun", "steps": 3},
    "deep shrink below the cached level": {"patches": [shrink(3, 1.0)]},
    "sd15": {"family": "sd15"},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_deepcache_matches_the_reference(comfyui, name):
    assert_matches_reference(comfyui, "cuda", **SETTINGS[name])


@pytest.mark.parametrize("engine", ENGINES)
def test_deepcache_matches_the_reference_on_each_engine(comfyui, engine):
    assert_matches_reference(comfyui, engine, **SETTINGS["sag and controlnet"])


@pytest.mark.parametrize("interval, layer, block, depth", [(2, 0, 0, 1), (5, 1, 1, 3), (3, 2, 2, 5)])
def test_the_widgets_choose_the_steps_and_the_blocks(comfyui, interval, layer, block, depth):
    cache = {"interval": interval, "layer": layer, "block": block}
    assert_matches_reference(comfyui, "cuda", cache, {"interval": interval, "depth": depth}, control=1.0)


def test_steps_outside_the_range_run_the_full_unet(comfyui):
    """The five steps lie at 0, 200, 400, 600 and 800."""
    assert_matches_reference(
        comfyui, "cuda", {"interval": 5, "start": 100, "end": 700}, {"interval": 5, "first": 1, "last": 3}
    )


@pytest.mark.parametrize("change", [{"patches": [shrink(1, 0.1)]}, {"control": 0.1}], ids=["shape", "controlnet"])
def test_call_with_changed_inputs_runs_the_full_unet(comfyui, change):
    assert_matches_reference(comfyui, "cuda", expected={"also_whole": 1}, **change)


def test_unbatched_cond_and_uncond_keep_separate_features_with_sag_and_pag(comfyui, monkeypatch):
    monkeypatch.setattr("comfy.samplers.can_concat_cond", lambda a, b: a is b)  # As when memory is short.
    assert_matches_reference(comfyui, "cuda", patches=[SAG, PAG], seed=2)


def test_interval_one_is_no_cache(comfyui):
    found = comfyui.run(workflow(ours("cuda", interval=1)), resample=True)
    exact = comfyui.run(workflow([("ModelSpeedup", {"engine": "cuda"})]), resample=True)
    assert torch.equal(found.latents[0], exact.latents[0])
    assert "DeepCache" not in report_of(found, "cuda").line()


def test_skipped_blocks_and_their_concatenations_do_not_run(comfyui, monkeypatch):
    visited, forward = [], DeployableBlock.forward

    def watched(block, *args, **kwargs):
        side, _, rest = block.name.partition("_block")
        place = (side, 0 if side == "middle" else int(rest.split(".")[1])) if rest else None
        if place and visited[-1:] != [place]:
            visited.append(place)
        return forward(block, *args, **kwargs)

    monkeypatch.setattr(DeployableBlock, "forward", watched)
    report_of(comfyui.run(workflow(ours("cuda", block=0), steps=2), resample=True), "cuda")
    whole = [*(("input", i) for i in range(6)), ("middle", 0), *(("output", i) for i in range(6))]
    assert visited == [*whole, ("input", 0), ("input", 1), ("output", 4), ("output", 5)]


def test_each_run_starts_with_an_empty_cache_and_leaks_no_tensor(comfyui, monkeypatch):
    kept, features = [], shortcut.Features

    def watched(hidden, transformer_index):
        kept.append(weakref.ref(hidden))
        return features(hidden, transformer_index)

    monkeypatch.setattr(shortcut, "Features", watched)
    gc.disable()
    try:
        first, second = (comfyui.run(workflow(ours("cuda")), resample=True) for _ in range(2))
        assert [tensor() for tensor in kept] == [None] * 4
    finally:
        gc.enable()
    assert "model0" not in second.node_seconds and report_of(second, "cuda")
    assert torch.equal(first.latents[0], second.latents[0])


def test_a_later_speed_up_node_without_the_booster_is_exact(comfyui):
    found = comfyui.run(workflow([*ours("cuda"), ("ModelSpeedup", {"engine": "cuda"})]))
    assert distance(found, comfyui.run(workflow([]))) < tolerance(found)
    assert "DeepCache" not in report_of(found, "cuda").line()


def test_deepcache_is_disabled_by_a_patch_that_may_count_blocks(comfyui):
    setting = {"patches": [("AfterMiddle", {})]}
    found = comfyui.run(workflow(ours("cuda"), **setting))
    assert distance(found, comfyui.run(workflow([], **setting))) < tolerance(found)
    assert NOT_APPLIED in report_of(found, "cuda").line() and NOT_APPLIED in found.statuses["model1"]


def test_deepcache_reports_not_applied_without_an_engine(comfyui, monkeypatch):
    for engine in backends.ENGINES.values():
        monkeypatch.setattr(type(engine), "why_unavailable", lambda *_: "there is none here")
    found = comfyui.run(workflow(ours("auto")))
    assert torch.equal(found.latents[0], comfyui.run(workflow([])).latents[0])
    assert NOT_APPLIED in found.statuses["model0"]


@pytest.mark.parametrize(
    "cache, message",
    [({"layer": 3}, "cache_layer_id is 3; this UNet takes 0 to 2"), ({"block": 5}, "cache_block_id is 5.*0 to 4")],
)
def test_a_block_that_the_unet_lacks_is_an_error(comfyui, cache, message):
    with pytest.raises(RunnerError, match=message):
        comfyui.run(workflow(ours("cuda", **cache)))


def test_deepcache_stays_on_when_vram_is_full(comfyui, monkeypatch):
    leave_no_room(monkeypatch, small_picture=True)
    assert_matches_reference(comfyui, "cuda")
