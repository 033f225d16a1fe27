"""Patch objects like IPAdapter's run inside the graph, with their image, weight and range as its inputs."""

import copy
from types import SimpleNamespace

import pytest
import torch

from onediff_comfy.register_comfy import image_prompts
from onediff_comfy.register_comfy.sources import fingerprint
from onediff_comfy.runner.errors import NodeError
from support.look_alikes import CrossAttentionPatch as pack
from support.workflows import FAST, control, custom_node, picture, sag

PLAIN = picture(FAST)
FUNCTIONS = (pack.Attn2Replace.__call__, pack.image_attention, pack.tensor_to_size)
WEIGHTS = {
    "by layer": {1: 1.5, 3: 0.0, 4: -1.0},
    "by layer, other": {1: -2.0, 3: 0.0, 4: 1.0},
    "other layers": {1: 0.0, 3: 2.0, 4: 1.0},
}


@pytest.fixture(autouse=True)
def known(rig, monkeypatch):
    from comfy.ldm.modules.attention import optimized_attention

    monkeypatch.setattr(pack, "optimized_attention", optimized_attention)
    monkeypatch.setattr(image_prompts, "KNOWN", {fingerprint(function.__code__) for function in FUNCTIONS})


def cross_attentions(unet):
    for path, module in unet.named_modules():
        if path.endswith("attn2"):
            stage, *numbers = (part for part in path.split(".") if part.isdigit() or "_block" in part)
            stage = stage.partition("_")[0]
            yield (stage, 0 if stage == "middle" else int(numbers[0]), int(numbers[-1])), module


@custom_node
def image_prompted(model, image, weight, start, end, weight_type, masked, bias):
    dtype = model.get_model_object("manual_cast_dtype") or model.model_dtype()
    generator, place = torch.Generator().manual_seed(image), {"device": model.load_device, "dtype": dtype}
    cond, uncond = torch.randn(2, 1, 4, 16, generator=generator).to(**place)
    mask = torch.rand(1, 8, 8, generator=generator).to(**place) if masked else None
    layers, clone = torch.nn.ModuleDict(), model.clone()
    table = clone.model_options["transformer_options"].setdefault("patches_replace", {}).setdefault("attn2", {})
    for number, (where, attention) in enumerate(cross_attentions(model.model.diffusion_model)):
        for part in "kv":
            layer = layers[f"{number}_to_{part}_ip"] = torch.nn.Linear(16, attention.heads * attention.dim_head, bias)
            for tensor in layer.parameters():
                tensor.data = torch.randn(tensor.shape, generator=generator).to(**place) / 4
        patch = table[where] = copy.copy(table.get(where, pack.Attn2Replace()))
        given = {"ipadapter": SimpleNamespace(ip_layers=SimpleNamespace(to_kvs=layers)), "module_key": str(number)}
        given |= {"weight": WEIGHTS.get(weight, weight), "weight_type": weight_type, "cond": cond, "uncond": uncond}
        given |= {"mask": mask, "sigma_start": start, "sigma_end": end}
        patch.callback, patch.kwargs = [*patch.callback, pack.image_attention], [*patch.kwargs, given]
    return clone


def adapter(image=1, weight=1.0, start=99.0, end=0.0, weight_type="linear", masked=False, bias=False):
    return lambda model: image_prompted(model, image, weight, start, end, weight_type, masked, bias)


def assert_converted(*runs):
    for run in runs:
        assert run.unet.converted >= {"IPAdapter or InstantID"} and not run.unet.opaque


@pytest.mark.every_engine
def test_a_new_image_weight_or_range_builds_nothing(rig):
    changes = [{}, {"image": 2}, {"weight": -0.7}, {"weight": 0.0}, {"end": 2.0}, {"start": 2.0, "weight": 2.0}]
    first, *later = rig.follows(*(picture(FAST, adapter(**change)) for change in changes), baseline=PLAIN)
    assert_converted(first, *later)
    assert [bool(run.recordings) for run in later] == [False, False, True, False, False]  # Once without the adapter.
    assert [run.unet.joined for run in later] == [3, 3, 2, 3, 3] or rig.engine != "cuda"


@pytest.mark.parametrize("off", [{"weight": 0.0}, {"start": 0.0}], ids=["weight 0", "out of range"])
def test_an_adapter_that_stock_skips_is_not_computed(rig, off):
    with pytest.raises(NodeError, match="size of tensor"):  # Its mask does not fit so narrow a picture.
        rig.stock(picture(adapter(masked=True), size=(96, 24)))
    (run,) = rig.follows(picture(FAST, adapter(masked=True, **off), adapter(2), size=(96, 24)))
    assert_converted(run)


@custom_node
def rewritten_in_mid_run(model, what):
    table = model.model_options["transformer_options"]["patches_replace"]["attn2"]
    given = next(iter(table.values())).kwargs[0]
    tensors = [given["cond"]] if what == "image" else list(given["ipadapter"].ip_layers.to_kvs.parameters())

    def apply_model(executor, *args, **kwargs):
        torch._foreach_neg_([tensor.data for tensor in tensors])
        return executor(*args, **kwargs)

    clone = model.clone()
    clone.model_options["transformer_options"]["patches_replace"]["attn2"] = table
    clone.add_wrapper("apply_model", apply_model)
    return clone


@pytest.mark.parametrize("what", ["image", "weights"])
def test_a_write_into_the_adapter_takes_effect_at_the_next_call(rig, what):
    workflow = picture(FAST, adapter(), lambda model: rewritten_in_mid_run(model, what), steps=4)
    assert_converted(*rig.follows(workflow, baseline=picture(adapter(), steps=4)))


def test_a_new_size_records_nothing(rig):
    sizes = [(64, 64), (96, 64), (128, 96)]
    runs = rig.follows(*(picture(adapter(), FAST, size=size) for size in sizes))
    assert_converted(*runs)
    assert runs[-1].recordings == 0


def test_weights_by_layer_or_by_stage(rig):
    adapters = [adapter(weight=name) for name in WEIGHTS] + [adapter(weight_type="weak output"), adapter()]
    runs = rig.follows(*(picture(FAST, each) for each in adapters), baseline=PLAIN)
    assert_converted(*runs)
    assert runs[1].recordings == 0


def test_two_adapters_with_a_mask_sag_and_a_controlnet(rig):
    def workflow(image):
        return picture(adapter(image, masked=True), FAST, adapter(3, end=2.0), sag(), controls=[control()])

    runs = rig.follows(workflow(1), workflow(2), baseline=PLAIN, thresholds=True)
    assert_converted(*runs)
    assert runs[1].recordings == 0


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_another_version_runs_as_python(rig, function):
    image_prompts.KNOWN.remove(fingerprint(function.__code__))
    (run,) = rig.follows(picture(FAST, adapter()), baseline=PLAIN)
    assert run.unet.opaque == {"Attn2Replace"} and not run.unet.converted


def test_projections_with_a_bias_run_as_python(rig):
    (run,) = rig.follows(picture(FAST, adapter(bias=True)), baseline=PLAIN)
    assert run.unet.opaque == {"Attn2Replace"}


def test_attention_that_is_replaced_in_the_pack_takes_effect(rig, monkeypatch):
    workflow, attention = picture(FAST, adapter()), pack.optimized_attention
    (before,) = rig.follows(workflow, baseline=PLAIN)
    monkeypatch.setattr(pack, "optimized_attention", lambda *args: -attention(*args))
    stock, ours = rig.stock(workflow, fresh=True), rig.ours(workflow)
    assert 4 * (ours.value - stock.value).norm() < (before.value - stock.value).norm()
    assert ours.unet.replays and not ours.unet.converted
