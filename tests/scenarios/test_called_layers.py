"""Layers whose weights a graph cannot read are called, and captured only while trusted and at fixed addresses."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch as replaced

import pytest
import torch

from onediff_comfy.deploy.weights.layer_modes import LayerModes
from onediff_comfy.engines.cuda.called_layers import CalledLayersBoundGraph
from onediff_comfy.host import pace
from onediff_comfy.host.weights import dynamic as dynamic_weights
from onediff_comfy.host.weights import layers
from support.full_card import leave_no_room
from support.rig import CALLS, has_dynamic_vram
from support.third_party import resident
from support.transformers import IN_FP32, drawn_by, load_with_layers, lora, transformer
from support.workflows import FAST, custom_node, picture

ON_GPU = torch.cuda.is_available()
BLOCKS, STEPS = 4, 4
LORA = lora("flux")


def flux(*chain, **rest):
    return drawn_by("flux", FAST, *chain, steps=STEPS, **rest)


@pytest.fixture
def events(monkeypatch):
    """Treats every linear layer as quantised, counts captures and replays, and lists each call's placement."""
    for module in (layers, dynamic_weights):
        monkeypatch.setattr(module, "is_quantized", lambda layer: hasattr(layer, "in_features"))
    counts, held = Counter(), LayerModes.pinned
    counts.placements = []
    for name in ("capture_begin", "replay"):

        def counted(*args, name=name, method=getattr(torch.cuda.CUDAGraph, name), **kwargs):  # noqa: B008
            counts[name] += 1
            return method(*args, **kwargs)

        monkeypatch.setattr(torch.cuda.CUDAGraph, name, counted)

    @contextmanager
    def listed(live):
        with held(live) as placement:
            counts.placements.append(placement)
            yield placement

    monkeypatch.setattr(LayerModes, "pinned", listed)
    return counts


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["", "_int8", "_fp8"])
@pytest.mark.parametrize("chain", [[], [resident]], ids=["default", "resident"])
def test_gemms_run_inside_captures_and_give_the_same_bits(rig, events, form, chain):
    if form and rig.comfyui.version == "0.3.75":
        pytest.skip("needs comfy-kitchen")
    plain, patched = (flux(*chain, *more, model=transformer("flux" + form)) for more in ([], [LORA]))
    first, _, again = rig.follows(plain, patched, plain, dtype=torch.bfloat16)
    assert torch.equal(first.value, again.value) and not again.unet.notes
    events.clear()
    rig.ours(plain)
    # At each load, dynamic VRAM may move the weights under 16 KiB, and a tiny model has GEMMs that small.
    assert events["capture_begin"] <= (BLOCKS if has_dynamic_vram() and not chain else 0)
    assert events["replay"] == BLOCKS * STEPS - 2 * events["capture_begin"]  # Two eager calls precede a capture.


@pytest.mark.gpu
def test_no_capture_from_before_the_latest_warm_up_is_replayed(rig, events, monkeypatch):
    """comfy-kitchen may reallocate a stream's scratch memory when it first runs a size on that stream."""
    seen, run, begin, replay = (
        [],
        CalledLayersBoundGraph._run,
        torch.cuda.CUDAGraph.capture_begin,
        torch.cuda.CUDAGraph.replay,
    )
    faults = []

    def noted(runner, weights, sizes, tensors, *rest):
        key = torch.cuda.current_stream(), id(runner._executable), *(tensor.shape for tensor in tensors)
        if key[0] != torch.cuda.default_stream() and key not in seen:
            faults.append(torch.cuda.is_current_stream_capturing())
            seen.append(key)
        return run(runner, weights, sizes, tensors, *rest)

    def begun(graph, *args, **kwargs):
        graph.age = len(seen)
        begin(graph, *args, **kwargs)

    monkeypatch.setattr(CalledLayersBoundGraph, "_run", noted)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begun)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: faults.append(g.age != len(seen)) or replay(g))
    rig.follows(flux(resident), flux(resident, size=(96, 64)), flux(resident))
    assert len(seen) == 4 and events["replay"] and not any(faults)


def test_after_a_new_lora_the_layers_upload_before_any_capture_runs(rig, dynamic, events):
    rig.stock(flux(LORA))
    rig.follows(flux())
    before = events.placements[-BLOCKS:]
    events.placements.clear()
    rig.follows(flux(LORA), baseline=flux())
    assert events.placements[:BLOCKS] == [None] * BLOCKS and all(events.placements[BLOCKS:])
    assert ON_GPU or events.placements[BLOCKS:] == before * (STEPS - 1)


@custom_node
def at_the_third_step(model, change):
    def apply_model(executor, x, *args, **kwargs):
        options = args[-1]
        if options["sigmas"][0] != options["sample_sigmas"][2]:
            return executor(x, *args, **kwargs)
        with CHANGES[change](executor.class_obj, x.device):
            return executor(x, *args, **kwargs)

    clone = model.clone()
    clone.add_wrapper("apply_model", apply_model)
    return clone


@contextmanager
def _eviction(model, device):
    model.dynamic_vbars[device].free_memory(1 << 30)
    yield


def _another_weight(model, device):
    layer = model.diffusion_model.single_blocks[1].linear2
    return replaced.dict(layer._parameters, weight=torch.nn.Parameter(-layer.weight, requires_grad=False))


CHANGES = {"eviction": _eviction, "weight": _another_weight}


def test_weights_that_are_evicted_in_mid_run_stream_between_our_kernels(rig, dynamic, events):
    rig.follows(flux(LORA, lambda model: at_the_third_step(model, "eviction")), baseline=flux())
    assert events.placements[-2 * BLOCKS :] == [None] * 2 * BLOCKS and events.placements[-2 * BLOCKS - 1]
    rig.follows(flux())
    assert all(events.placements[-BLOCKS:])


def test_a_weight_that_is_swapped_in_mid_run_takes_effect(rig, events):
    rig.follows(flux(resident, lambda model: at_the_third_step(model, "weight")), baseline=flux(resident))
    assert all(events.placements) and len(set(events.placements)) == BLOCKS + 1


at_both_sizes = pytest.mark.parametrize("small_picture", [False, True], ids=["large", "small"])


def run_without_room_for_graphs(rig, monkeypatch, small_picture):
    from comfy.model_base import BaseModel

    leave_no_room(monkeypatch, small_picture=small_picture)
    rig.stock(flux())
    estimate = BaseModel.memory_required  # Only we leave out the shapes of the conditioning.
    monkeypatch.setattr(BaseModel, "memory_required", lambda m, s, **k: estimate(m, s, **k) if k else 1 << 50)
    (run,) = rig.follows(flux(), in_graphs=not small_picture)
    return run


@at_both_sizes
def test_without_room_for_graphs_only_a_large_picture_is_worth_our_kernels(rig, events, monkeypatch, small_picture):
    run = run_without_room_for_graphs(rig, monkeypatch, small_picture)
    assert ("VRAM is too short" in run.unet.line()) == small_picture


@pytest.mark.gpu
@at_both_sizes
def test_without_room_for_graphs_nothing_is_captured(rig, events, monkeypatch, small_picture):
    run_without_room_for_graphs(rig, monkeypatch, small_picture)
    assert not events["capture_begin"]


def run_with_graphs_switched_off(rig, monkeypatch):
    from comfy.cli_args import args

    monkeypatch.setattr(args, "disable_cuda_graphs", True, raising=False)
    monkeypatch.setattr(pace, "effective_sms", lambda device: 0)
    return rig.follows(flux(), flux(LORA))[1]


def test_with_graphs_switched_off_no_layer_is_pinned_for_a_capture(rig, events, monkeypatch):
    run = run_with_graphs_switched_off(rig, monkeypatch)
    assert run.unet.replays and "CUDA graphs are switched off" in run.unet.line()
    assert not events.placements


@pytest.mark.gpu
def test_with_graphs_switched_off_nothing_is_captured(rig, events, monkeypatch):
    assert run_with_graphs_switched_off(rig, monkeypatch).unet.replays and not events["capture_begin"]


def own_layers(kinds):
    import comfy.ops

    def own(stock):
        def forward(self, x):
            CALLS.append((stock.__name__, type(x.shape[1])))
            return 0.9 * stock.forward(self, x)

        return type(stock.__name__, (stock,), {"forward": forward})

    return {kind: own(getattr(comfy.ops.manual_cast, kind)) for kind in kinds.split()}


@custom_node
def with_own_layers(file, kinds):
    return load_with_layers(file, own_layers(kinds))


@pytest.mark.parametrize("family", ["flux", "z_image", "qwen_image", "cosmos", "sd3"])
@pytest.mark.parametrize("kinds", ["Linear", "Linear LayerNorm"])
def test_another_packs_layers_run_once_a_call_and_the_rest_is_fused(rig, compiled, family, kinds):
    model = with_own_layers(rig.comfyui.stand_in(f"tiny_{family}.safetensors").name, kinds)
    workflows = [drawn_by(family, IN_FP32, FAST, model=model, size=size) for size in ((64, 64), (96, 64), (64, 96))]
    first, _, last = rig.follows(*workflows, baseline=drawn_by(family, IN_FP32))
    assert first.calls and "Linear" in first.unet.opaque and first.unet.opaque_packs == {"test_called_layers.py"}
    assert compiled["attention"] and compiled["modulate"] and not (compiled["linear"] or last.recordings)
    assert "in layers that run as they are" in first.unet.share()


@pytest.mark.parametrize("kinds", ["Linear", "LayerNorm"])
def test_another_packs_linear_layers_are_left_to_stock_when_cpu_bound(rig, monkeypatch, kinds):
    monkeypatch.setattr(pace, "effective_sms", lambda device: 1)
    monkeypatch.setattr(pace, "_LAYER_FLOPS", 1e6)
    model = with_own_layers(rig.comfyui.stand_in("tiny_flux.safetensors").name, kinds)
    workflows = [drawn_by("flux", IN_FP32, FAST, model=model, size=size) for size in ((64, 64), (256, 256))]
    small, large = rig.follows(*workflows, baseline=drawn_by("flux", IN_FP32), in_graphs=False)
    assert large.unet.replays and not large.unet.reasons
    assert ("would only wait" in small.unet.line()) == (kinds == "Linear") != bool(small.unet.replays)


def test_a_unet_of_another_packs_layers(rig, compiled):
    model = with_own_layers(rig.comfyui.stand_in("tiny_sdxl.safetensors").name, "Linear")
    (run,) = rig.follows(picture(FAST, model=model), baseline=picture(), in_graphs=False)
    assert compiled["norm_groups"] and compiled["geglu"] and run.unet.work_in_graphs > 0.9 and not run.unet.joined
