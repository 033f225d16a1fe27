"""Prompt sequences on cached loaders, in which other packs save, wrap, mark and edit the loaders' outputs."""

import copy
import os
import random
import weakref

import pytest

from support.adapters import draw
from support.meddling_with_objects import (
    FIRST,
    LEFT_WRAPPED,
    LOOKS,
    MARKED,
    WRAPS,
    decoded_wrapped,
    looking,
    switched,
)
from support.rig import distance, has_dynamic_vram, tolerance, vae_dtype
from support.workflows import control, custom_node, image, node, picture

SEQUENCES = int(os.environ.get("MEDDLING_SEQUENCES", 12)) // 2
NODE, SWITCH, STOCK = "VAE Speedup", "switch", "stock"
SEEN = []

pytestmark = pytest.mark.every_engine


@pytest.fixture(autouse=True)
def own_models(rig):
    for name in (FIRST, "tiny_controlnet.safetensors"):
        rig.comfyui.stand_in(name)
    yield
    rig.comfyui.free_memory()


@custom_node
def latent(seed):
    return {"samples": draw(str(seed), 1, 4, 8, 8).mul(20)}


@custom_node
def noted(vae):
    SEEN.append(weakref.ref(vae.first_stage_model.decoder))
    return vae


FAST_VAE = node.VaeSpeedup(vae=noted(MARKED[2]))


def queued(rig, steps):
    """Runs each workflow in its mode (stock, node or switch). Loaders are fresh at the start and cached afterwards."""
    rig.comfyui.free_memory()
    runs = []
    for mode, workflow in steps:
        prompt, output = rig._prompt(workflow, rig.engine if mode == NODE else None)
        runs.append(rig._run(switched(rig, prompt) if mode == SWITCH else prompt, output))
    return runs


def follows(rig, steps):
    """Asserts that each run matches the same sequence on stock, and is sped up unless its mode is stock."""
    wanted, runs = queued(rig, [(STOCK, workflow) for _, workflow in steps]), queued(rig, steps)
    for number, ((mode, _), stock, run) in enumerate(zip(steps, wanted, runs, strict=True)):
        assert distance(run.value, stock.value) <= 3 * tolerance(vae_dtype()), (number, run.lines)
        assert run.calls == stock.calls, number
        if mode == STOCK:
            assert not run.reports, (number, run.lines)
        else:
            assert run.reports and all(report.replays for report in run.reports), (number, run.lines)
    rig.comfyui.free_memory()
    assert SEEN and not any(weak() for weak in SEEN)
    return runs


def decoded(samples, vae=FAST_VAE):
    return node.VAEDecode(samples=samples, vae=vae)


@pytest.mark.parametrize("mode", [NODE, SWITCH])
@pytest.mark.parametrize("kind", WRAPS)
def test_a_wrapped_decode_takes_effect_and_leaves_nothing_of_ours(rig, kind, mode):
    plain, wrapped = decoded(latent(0)), decoded_wrapped(FAST_VAE, latent(0), kind, 0.5)
    before, during, stock, after = follows(rig, [(mode, plain), (mode, wrapped), (STOCK, plain), (mode, plain)])
    assert distance(during.value, before.value) > 0.05
    assert (distance(stock.value, before.value) > 0.05) == bool(after.vae.fallbacks) == (kind in LEFT_WRAPPED)


@custom_node
def copied_and_edited(vae, samples, kind):
    """Wraps and unwraps `decode`, then decodes with an edited deep copy of the VAE.

    Unwrapping leaves a bound method on the network, and the copy's method must read the copy's attributes.
    """
    WRAPS[kind](vae.first_stage_model, 0.5, lambda: None)
    vae = copy.deepcopy(vae)
    vae.first_stage_model.post_quant_conv.weight.data.mul_(-1)
    assert vars(vae.first_stage_model.decode.__self__) is vars(vae.first_stage_model)
    return vae.decode(samples["samples"])


@pytest.mark.parametrize("kind", ["assigns_it_back", "writes_it_back_into_the_dict", "binds_the_class_function"])
def test_a_deep_copy_of_a_vae_whose_decode_was_restored_is_independent(rig, kind):
    if has_dynamic_vram():
        pytest.skip("the comparison would have to copy a dynamically loaded VAE")
    plain = decoded(latent(0))
    edited, after = follows(rig, [(NODE, copied_and_edited(FAST_VAE, latent(0), kind)), (NODE, plain)])
    assert distance(edited.value, after.value) > 0.05


def sampled(*chain, controlled=False, seed=1):
    controls = [control(MARKED[3], image((32, 32)))] * controlled
    return picture(*chain, model=MARKED[1], controls=controls, size=(32, 32), steps=1, seed=seed)


@pytest.mark.parametrize("kind", LOOKS)
def test_with_the_switch_a_node_sees_what_the_loader_gave_and_the_next_prompt_is_stock(rig, kind):
    plain, changed = (decoded(sampled(*chain, controlled=True)) for chain in ([], [looking(kind)]))
    before, ours, _ = follows(rig, [(SWITCH, plain), (SWITCH, changed), (STOCK, changed)])
    assert distance(ours.value, before.value) > 0.01
    assert sorted(report.model for report in ours.reports) == ["ControlNet", "UNet", "VAE"]
    assert not any(report.fallbacks for report in ours.reports)


def drawn(draw, number):
    mode = draw.choice([NODE, SWITCH, SWITCH, STOCK])
    # A wired node is visible in the prompt, and gives the nodes after it other keys in ComfyUI's cache.
    kinds = [kind for kind in LOOKS if kind != "follows_its_links"] if mode == NODE else list(LOOKS)
    samples = sampled(*map(looking, draw.sample(kinds, draw.randrange(3))), controlled=draw.random() < 0.3, seed=number)
    if draw.random() < 0.4:
        return mode, decoded(samples)
    return mode, decoded_wrapped(FAST_VAE, samples, draw.choice(list(WRAPS)), draw.choice([0.7, -1.0]))


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_random_meddling_with_objects(rig, seed):
    draw = random.Random(seed)
    follows(rig, [drawn(draw, number) for number in range(4)])
