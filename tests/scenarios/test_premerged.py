"""A streamed int8 or fp8 layer has its LoRAs merged once, bit-identically to ComfyUI's merge on every call."""

from collections import Counter

import pytest
import torch

from onediff_comfy.host.vram import budget
from onediff_comfy.host.weights import premerged
from support.rig import has_dynamic_vram
from support.transformers import drawn_by, lora, transformer
from support.workflows import FAST

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("form", ["int8", "fp8"])]
STEPS = 3


@pytest.fixture
def weights(rig, monkeypatch):
    """Makes every layer stream. Counts the merges, and lists the bytes of each weight that a GEMM is given."""
    if not has_dynamic_vram():
        pytest.skip("needs dynamic VRAM")
    import comfy.lora
    import comfy.ops
    from comfy_aimdo import model_vbar

    seen, merge, uncast = Counter(), comfy.lora.calculate_weight, comfy.ops.uncast_bias_weight
    seen.bits = {}

    def counted(patches, weight, key, **options):
        seen[key] += 1
        return merge(patches, weight, key, **options)

    def listed(layer, weight, *rest):
        if "_v" in vars(layer) and hasattr(weight, "_qdata"):
            parts = weight._qdata.view(torch.uint8), weight._params.scale
            seen.bits.setdefault(layer.seed_key, set()).add(tuple(each.cpu().numpy().tobytes() for each in parts))
        return uncast(layer, weight, *rest)

    for owner, name, function in ((comfy.lora, "calculate_weight", counted), (comfy.ops, "uncast_bias_weight", listed)):
        function.__code__ = function.__code__.replace(co_filename=owner.__file__)  # It must not count as a pack's.
        monkeypatch.setitem(function.__globals__, "__file__", owner.__file__)
        monkeypatch.setattr(owner, name, function)
    rig.comfyui.free_memory()
    monkeypatch.setattr(model_vbar, "vbar_fault", {}.get)  # No page ever fits.
    monkeypatch.setattr(budget, "allow", lambda *args: budget.NOTHING)
    yield seen
    rig.comfyui.free_memory()


def flux(form, strength, **rest):
    return drawn_by(
        "flux", FAST, lora("flux", strength), model=transformer(f"flux_{form}"), cfg=1.0, steps=STEPS, **rest
    )


def observed(weights, queue):
    weights.clear()
    weights.bits = {}
    return queue(), dict(weights), weights.bits


def test_each_lora_is_merged_once_and_is_bit_identical_to_stock(rig, weights, form):
    earlier = None
    for strength in (2.0, -1.0):
        _, merges, stock = observed(weights, lambda: rig.stock(flux(form, strength), fresh=True))  # noqa: B023
        streamed = [key for key, count in merges.items() if count == STEPS and key.removesuffix(".weight") in stock]
        first, merges, bits = observed(weights, lambda: rig.ours(flux(form, strength)))  # noqa: B023
        assert streamed and {merges[key] for key in streamed} == {1} and bits == stock != earlier
        second, merges, bits = observed(weights, lambda: rig.ours(flux(form, strength, seed=2)))  # noqa: B023
        assert merges.keys().isdisjoint(streamed) and bits == stock
        assert not (first.unet.stock_calls or second.unet.stock_calls) and second.unet.replays
        earlier = stock


def test_ram_that_comfyui_takes_back_is_filled_again(rig, weights, form):
    import comfy.model_management as manager

    _, merges, before = observed(weights, lambda: rig.ours(flux(form, 2.0)))
    assert manager.free_pins(1 << 40, evict_active=True) > 0
    _, again, after = observed(weights, lambda: rig.ours(flux(form, 2.0)))
    assert after == before and again.keys() == merges.keys()


def test_without_free_ram_the_lora_is_merged_on_every_call_and_the_status_says_so(rig, weights, form, monkeypatch):
    monkeypatch.setattr(premerged, "_MIN_FREE_RAM", 1 << 60)
    _, _, stock = observed(weights, lambda: rig.stock(flux(form, 2.0), fresh=True))
    run, merges, bits = observed(weights, lambda: rig.ours(flux(form, 2.0)))
    assert bits == stock and max(merges.values()) >= STEPS and premerged.NO_RAM in run.unet.notes
