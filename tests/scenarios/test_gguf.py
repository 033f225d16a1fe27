"""GGUF layers are recorded, and a kernel produces each weight with its LoRAs."""

import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from gguf import GGMLQuantizationType, quants

from onediff_comfy.engines.cuda.kernels import KERNELS, gguf_weights
from onediff_comfy.register_comfy import gguf
from support import gguf_models
from support.adapters import draw
from support.gguf_models import MIXED, gguf_model
from support.rig import CALLS, distance
from support.transformers import IN_FP32, drawn_by, lora
from support.workflows import FAST, custom_node, picture
from support.workflows import lora as sdxl_lora

ON_GPU = torch.cuda.is_available()
QKV = "diffusion_model.double_blocks.0.img_attn.qkv.weight"


def unpacked_by_gguf(data, kind, dtype):
    return torch.from_numpy(quants.dequantize(data.numpy(), GGMLQuantizationType[kind])).flatten().to(dtype)


@pytest.fixture(autouse=True)
def pack(rig, engine_in_use, monkeypatch):
    """Installs the GGUF pack. On a CPU the `gguf` package replaces the kernel, which test_dequantize.py covers."""
    if not ON_GPU:
        monkeypatch.setattr(gguf_weights, "dequantize", unpacked_by_gguf)
        monkeypatch.setattr(engine_in_use, "kernels", lambda: {gguf.produce_weight: KERNELS[gguf.produce_weight]})
    rig.comfyui.free_memory()
    yield gguf_models.install(rig.comfyui, monkeypatch)
    rig.comfyui.free_memory()


@pytest.fixture
def counts(monkeypatch):
    """Tracks the types that the kernel has unpacked, and the groups of LoRAs added by a rank-k update."""
    counted, unpack, add = Counter(), gguf_weights.dequantize, gguf_weights._add_loras
    monkeypatch.setattr(gguf_weights, "dequantize", lambda *args: counted.update(args[1:2]) or unpack(*args))
    monkeypatch.setattr(gguf_weights, "_add_loras", lambda *args: counted.update([len(args[1])]) or add(*args))
    return counted


def flux(*chain, types="Q4_K", **rest):
    return drawn_by("flux", IN_FP32, *chain, model=gguf_model("flux", types), **{"cfg": 1.0} | rest)


def follows(rig, *workflows, **options):
    """Calls `rig.follows`, allowing for the real pack, which unpacks in fp16 and so is less accurate than we are."""
    return rig.follows(*workflows, dtype=torch.float16 if gguf_models.REAL_PACK else torch.float32, **options)


def assert_converted(report):
    assert "GGUF layers" in report.converted and not (report.opaque or report.called or report.notes), report.line()


def test_every_type_in_one_file(rig, counts):
    runs = follows(rig, flux(FAST, types=MIXED), flux(FAST, types=MIXED, size=(96, 64)), baseline=flux())
    assert counts.keys() == gguf.BLOCK_SIZES.keys() and not runs[1].recordings
    assert_converted(runs[0].unet)


@pytest.mark.parametrize("family", ["z_image", "qwen_image", "cosmos", "sd3"])
def test_other_transformers_with_a_lora(rig, counts, family):
    model = gguf_model(family, "Q8_0 Q5_K")
    plain, patched = (
        drawn_by(family, IN_FP32, FAST, *more, model=model, cfg=1.0, steps=1) for more in ([], [lora(family)])
    )
    (run,) = follows(rig, patched, baseline=plain)
    assert counts["Q8_0"] and counts[1]
    assert_converted(run.unet)


def test_a_unet_with_loras_on_its_convolutions(rig, counts):
    settings = {"model": gguf_model("sdxl", "Q8_0"), "size": (64, 64), "steps": 1}
    (run,) = follows(
        rig,
        picture(IN_FP32, FAST, sdxl_lora("conv"), **settings),
        baseline=picture(IN_FP32, **settings),
        in_graphs=False,
    )
    assert counts["Q8_0"] and counts[1] and run.unet.work_in_graphs > 0.95
    assert_converted(run.unet)


def test_a_new_lora_or_strength_records_nothing(rig, counts):
    chains = (
        [],
        [lora("flux")],
        [lora("flux", -1.0)],
        [lora("flux"), lambda m: patched(m, "alpha"), lora("flux", 1.0)],
        [],
    )
    first, *rest = follows(rig, *(flux(FAST, *chain) for chain in chains))
    assert first.recordings and not any(run.recordings for run in rest) and counts[1] and counts[3]
    assert torch.equal(first.value, rest[-1].value)


def adapter(kind, rows=192, alpha=None):
    from comfy import weight_adapter

    up, down = 4 * draw("up", rows, 6), draw("down", 6, 64)
    if kind == "lokr":
        return weight_adapter.LoKrAdapter(set(), (draw("a", 12, 8), 4 * draw("b", 16, 8), *[None] * 7))
    if kind == "oft":
        return weight_adapter.OFTAdapter(set(), (draw("blocks", 24, 8, 8) * 3, None, 0.0, None))
    magnitudes = 2 + draw("magnitudes", rows, 1).abs() if kind == "dora" else None
    return weight_adapter.LoRAAdapter(set(), (up.half(), down.half(), alpha, None, magnitudes, None))


@custom_node
def patched(model, kinds):
    clone = model.clone()
    for kind in kinds.split():
        if kind == "slice":
            clone.add_patches({(QKV, (0, 128, 64)): adapter(kind, 64)}, 1.5)
        elif kind == "difference":
            clone.add_patches({QKV: (draw("difference", 192, 64),), QKV[:-6] + "bias": (draw("bias", 192),)}, 2.0)
        else:
            clone.add_patches({QKV: adapter(kind, alpha=3.0)}, 2.0, -0.5 if kind == "rescaling" else 1.0)
    return clone


@pytest.mark.parametrize(
    ("kinds", "updates"),
    [
        ("slice", {1}),
        ("alpha alpha slice", {1, 2}),
        ("alpha dora alpha", {1}),
        ("alpha rescaling", {1}),
        ("lokr", set()),
        ("oft", set()),
        ("difference", set()),
    ],
)
def test_adapters_are_applied_in_stocks_order(rig, counts, kinds, updates):
    (run,) = follows(rig, flux(FAST, lambda model: patched(model, kinds)), baseline=flux())
    assert counts.keys() - {"Q4_K"} == updates
    assert_converted(run.unet)


@custom_node
def lora_edited_in_mid_run(model):
    def apply_model(executor, *args, **kwargs):
        is_first = args[-1]["sigmas"][0] == args[-1]["sample_sigmas"][0]
        edited.weights[0].copy_(up if is_first else -3 * up)
        return executor(*args, **kwargs)

    clone, up = model.clone(), (edited := adapter("alpha", alpha=3.0)).weights[0].clone()
    clone.add_patches({QKV: edited}, 2.0)
    clone.add_wrapper("apply_model", apply_model)
    return clone


def test_a_lora_that_is_edited_in_mid_run_is_never_stale(rig):
    follows(rig, flux(FAST, lora_edited_in_mid_run, steps=4), baseline=flux(lambda m: patched(m, "alpha"), steps=4))


def test_a_replaced_calculate_weight_gets_every_lora_once_on_our_unpacked_weight(rig, counts):
    import comfy.lora

    def halved(patches, weight, key, merge=comfy.lora.calculate_weight):
        CALLS.append((key, len(patches)))
        return merge([(patch[0] / 2, *patch[1:]) for patch in patches], weight, key)

    workflow = flux(FAST, lora("flux"), lambda model: patched(model, "alpha"))
    unchanged = rig.stock(workflow)
    with mock.patch.object(comfy.lora, "calculate_weight", halved):
        stock, ours = rig.stock(workflow, fresh=True), rig.ours(workflow)
    assert 4 * distance(ours.value, stock.value) < distance(unchanged.value, stock.value)
    assert ours.calls == stock.calls and counts == {"Q4_K": len(ours.calls)} and ours.unet.replays


def assert_runs_as_python(rig, workflow, cause):
    stock, ours = rig.stock(workflow, fresh=True), rig.ours(workflow)
    assert distance(ours.value, stock.value) < (5e-4 if ON_GPU else 1e-4) and ours.calls == stock.calls
    assert ours.unet.replays and "Linear" in ours.unet.opaque and cause in ours.unet.line()
    return ours


@pytest.mark.parametrize("name", ["get_weight", "dequantize_tensor"])
def test_changed_code_of_the_pack_runs_as_python(rig, pack, name):
    (before,) = follows(rig, flux(FAST))
    layer = next(kind for kind in vars(pack).values() if isinstance(kind, type) and "get_weight" in vars(kind))
    owner = layer if name == "get_weight" else sys.modules[layer.__module__]
    function = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args: CALLS.append(name) or function(*args) * 0.5):
        assert distance(assert_runs_as_python(rig, flux(FAST), "has not been tried").value, before.value) > 0.01
    assert_converted(follows(rig, flux(FAST))[0].unet)


def test_an_unknown_type_runs_as_python(rig, monkeypatch):
    monkeypatch.setattr(gguf, "BLOCK_SIZES", {})
    assert_runs_as_python(rig, flux(FAST), "no kernel for the type Q4_K")


def test_the_advanced_loaders_settings_run_as_python(rig):
    workflow = drawn_by("flux", IN_FP32, FAST, model=gguf_model("flux", "Q4_K", "bfloat16"), cfg=1.0)
    assert_runs_as_python(rig, workflow, "dequant_dtype or patch_dtype is set")


@custom_node
def with_attention_patch(model):
    clone = model.clone()
    clone.set_model_attn2_output_patch(lambda x, options: CALLS.append(options["block"]) or 3 * x)
    return clone


def test_a_python_patch_between_converted_layers(rig):
    settings = {"model": gguf_model("sdxl", "Q8_0"), "size": (64, 64), "steps": 1}
    workflow, plain = picture(IN_FP32, FAST, with_attention_patch, **settings), picture(IN_FP32, **settings)
    (run,) = follows(rig, workflow, baseline=plain, in_graphs=False)
    assert run.unet.opaque == {"<lambda>"} and run.unet.work_in_graphs > 0.95


@custom_node
def classes_after(samples, model):
    CALLS.extend(type(weight).__name__ for weight in model.model.parameters())
    return samples


def test_the_packs_tensors_keep_their_class(rig):
    latent = flux(FAST, types=MIXED)
    (run,) = follows(rig, classes_after(latent, latent.inputs["model"]))
    assert set(run.calls) - {"Parameter"}


@pytest.mark.gpu
def test_blocks_are_captured(rig, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    workflow = drawn_by("flux", FAST, model=gguf_model("flux", MIXED), cfg=1.0, steps=4)
    rig.follows(workflow, dtype=torch.bfloat16)
    replays.clear()
    assert_converted(rig.ours(workflow).unet)
    assert len(replays) == 4 * 4


@pytest.mark.gpu
def test_an_offloaded_model_uploads_its_packed_bytes(rig, counts, monkeypatch):
    import comfy.model_management as manager

    monkeypatch.setattr(manager, "vram_state", manager.VRAMState.NO_VRAM)
    devices, upload = set(), gguf_weights.on_device
    monkeypatch.setattr(
        gguf_weights, "on_device", lambda given, to: devices.add(given[0].device.type) or upload(given, to)
    )
    runs = follows(rig, flux(FAST, types=MIXED), flux(FAST, lora("flux"), types=MIXED), in_graphs=False)
    assert "cpu" in devices and counts["Q4_K"] and counts[1]
    assert all(run.unet.work_in_graphs > 0.95 and not run.unet.opaque for run in runs)
