"""Whether a call is too small to gain depends on its tokens, however the model packs its latent."""

from collections import Counter

import pytest
import torch

from onediff_comfy.host import pace
from onediff_comfy.host.tokens import count_tokens
from onediff_comfy.host.vram import budget
from onediff_comfy.register_comfy import gguf
from onediff_comfy.runner.bench.timing import Discard
from support.adapters import draw
from support.transformers import IN_FP32, drawn_by, prompt_for
from support.workflows import FAST, custom_node
from zoo import prompts

LATENTS = {"flux": (16, 16, 16), "flux2": (128, 8, 8), "qwen_image": (16, 1, 16, 16)}
"""A latent shape with 64 tokens for each family."""


@custom_node
def latent_of_64_tokens(family):
    return {"samples": draw("latent", 1, *LATENTS[family])}


def sampled(family, *chain, reference=0):
    positive = prompt_for(family, reference=reference)
    return drawn_by(family, IN_FP32, FAST, *chain, latent=latent_of_64_tokens(family), positive=positive, cfg=1.0)


def card_that_needs(monkeypatch, tokens):
    """Simulates a GPU without free VRAM, on which a call with fewer than `tokens` tokens is too small."""
    allow = budget.allow
    monkeypatch.setattr(budget, "allow", lambda *args: allow(*args)._replace(graphs=False, streams=True))
    monkeypatch.setattr(pace, "effective_sms", lambda device: tokens / pace._TOKENS)


@pytest.mark.parametrize("family", LATENTS)
@pytest.mark.parametrize("references", [0, 1])
@pytest.mark.parametrize("margin", [-1, 1], ids=["enough", "too few"])
def test_without_free_vram_the_tokens_of_picture_and_reference_decide(rig, monkeypatch, family, references, margin):
    card_that_needs(monkeypatch, 64 * (1 + references) + margin)
    (run,) = rig.follows(sampled(family, reference=references * LATENTS[family][-1]), in_graphs=False)
    assert ("VRAM is too short for graphs" in run.unet.line()) == (margin > 0) != bool(run.unet.replays)


def test_a_reference_image_counts_towards_the_activations(rig, monkeypatch):
    allow, estimates = budget.allow, []
    monkeypatch.setattr(budget, "allow", lambda *args: estimates.append(args[-1]) or allow(*args))
    for reference in (0, 16):
        rig.ours(sampled("flux", reference=reference))
    assert estimates[1] == pytest.approx(2 * estimates[0])


@pytest.mark.parametrize(
    "name",
    "Flux Flux2 ChromaRadiance QwenImage CosmosT2IPredict2 Krea2 Lens HunyuanImage21 JoyImage WAN21_T2V WAN22_T2V "
    "WAN21_HuMo HunyuanVideo15 LTXV LTXAV MiniMaxH3 SeedVR2 StableAudio ACEStep".split(),
)
def test_the_estimate_is_the_number_of_rows_that_a_model_embeds_or_projects(stocked_comfyui, monkeypatch, name):
    from comfy.model_base import BaseModel

    from zoo.building import is_available
    from zoo.nodes import NODES

    if not is_available(name):
        pytest.skip(f"this ComfyUI has no {name}")
    apply_model, calls = BaseModel._apply_model, []

    def measured(model, x, *args, **conditioning):
        rows, network = set(), model.diffusion_model

        def count(layer, inputs):
            rows.add(inputs[0].numel() // layer.in_features)

        layers = [layer for layer in network.modules() if hasattr(layer, "in_features") and not layer._modules]
        hooks = [layer.register_forward_pre_hook(count) for layer in layers]
        result = apply_model(model, x, *args, **conditioning)
        for hook in hooks:
            hook.remove()
        calls.append((count_tokens(network, x, conditioning), rows))
        return result

    monkeypatch.setattr(BaseModel, "_apply_model", measured)
    stocked_comfyui.add_nodes(NODES | {"Discard": Discard})
    stocked_comfyui.run(prompts.sampling(name, "tiny", 1), resample=True)
    assert calls and all(tokens in rows for tokens, rows in calls), calls


def test_references_in_a_nested_payload_count():
    """MiniMax H3 nests its references, and packs its video and audio into one row."""
    network, x = torch.nn.Module(), torch.empty(1, 1, 24 * 2 * 8 * 8)
    conditioning = {"latent_shapes": [(1, 24, 2, 8, 8)]}
    payload = {"payload": {"cond_video_latents": [torch.empty(1, 24, 1, 8, 8)]}}
    assert [count_tokens(network, x, each) for each in (conditioning, conditioning | payload)] == [32, 48]


@custom_node
def with_a_patch_in(model, slot):
    clone = model.clone()
    clone.set_model_patch(lambda *args, **kwargs: {}, slot)
    return clone


@pytest.mark.parametrize("slot", ["attn1_patch", "attn2_patch", "mlp_patch"])
def test_only_a_patch_that_the_model_calls_can_leave_it_to_stock(rig, monkeypatch, slot):
    if is_called := slot == "attn1_patch":
        rig.require("FluxKVCache")  # This node and the slot were added together.
    monkeypatch.setattr(pace, "effective_sms", lambda device: 1e-3)
    monkeypatch.setattr(pace, "_PATCHED_BLOCK_FLOPS", 1e15)
    (run,) = rig.follows(sampled("flux", lambda model: with_a_patch_in(model, slot)), in_graphs=False)
    assert ("would only wait for the CPU" in run.unet.line()) == is_called != bool(run.unet.replays)


def test_a_run_asks_once_whether_a_layer_is_unconverted_gguf(rig, monkeypatch):
    refusal, asked = gguf.refusal, Counter()
    monkeypatch.setattr(gguf, "refusal", lambda layer: asked.update([layer]) or refusal(layer))
    rig.ours(sampled("flux"))
    asked.clear()  # Recording a block asks too.
    rig.ours(sampled("flux", reference=16))
    assert set(asked.values()) == {1}
