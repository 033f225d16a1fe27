"""Functions that are replaced and modules that are edited, at any time and on either side of our nodes."""

import contextlib
import gc
import os
import random

import pytest

from support.meddling import (
    EDITS,
    KINDS,
    TIMES,
    decoded_thrice,
    meddled_control,
    meddling,
    with_edited_control_model,
    with_edited_network,
)
from support.meddling_anywhere import ANYWHERE, NETWORKS, WITHOUT_ATTENTION, interruptions
from support.rig import distance, error_floor, error_limit, vae_dtype
from support.third_party import foreign, resident
from support.transformers import IN_FP32, drawn_by
from support.workflows import FAST, checkpoint, control, fast_net, node, picture, sag, stock_net, text

SEQUENCES = int(os.environ.get("MEDDLING_SEQUENCES", 12))
WEAK_SAG = sag(0.25)
"""On so few tokens, one cell of its mask that rounding tips would outweigh a change."""
SIZES = [(64, 64), (96, 64), (64, 32)]


def sampled(*chain, **settings):
    return picture(resident, *chain, **{"steps": 2} | settings)


@pytest.mark.parametrize("kind", KINDS)
def test_meddling_takes_effect_from_the_step_in_which_it_starts_until_it_ends(rig, kind):
    plain = sampled(FAST, WEAK_SAG)
    *_, after = rig.follows(
        plain,
        sampled(FAST, WEAK_SAG, meddling(kind, "later steps")),
        sampled(meddling(kind, amount=0.5), FAST, WEAK_SAG, size=SIZES[1]),
        sampled(FAST, WEAK_SAG, size=SIZES[1]),
        in_graphs=False,
        thresholds=True,
    )
    after.assert_all_in_graphs(rig.engine)


@pytest.mark.parametrize("kind", ["torch_cat", "edits_the_context", "edits_its_layer", "attention_with_a_table"])
@pytest.mark.every_engine
def test_meddling_in_mid_run_on_every_engine(rig, kind):
    (run,) = rig.follows(sampled(FAST, meddling(kind, "later steps")), baseline=sampled(), in_graphs=False)
    assert run.unet.replays


@pytest.mark.parametrize("kind", [kind for kind in ANYWHERE if kind.startswith("attention")])
def test_code_that_is_met_after_a_patch_has_run_gets_stocks_values_and_both_run_once(rig, kind):
    patch = foreign("keeps_state")
    rig.follows(sampled(FAST, patch, meddling(kind)), baseline=sampled(patch), in_graphs=False)


@pytest.mark.parametrize("kind", ANYWHERE)
def test_meddling_with_a_transformer(rig, kind):
    chains = [FAST], [FAST, meddling(kind, "later steps")], [meddling(kind, amount=0.5), FAST], [FAST]
    *_, after = rig.follows(
        *(drawn_by("z_image" if "norms" in kind else "flux", resident, IN_FP32, *chain) for chain in chains),
        in_graphs=False,
    )
    after.assert_all_in_graphs(rig.engine)


@pytest.mark.parametrize("kind", ANYWHERE)
def test_meddling_with_a_controlnet_in_mid_run(rig, kind):
    nets = meddled_control(fast_net(), kind, "later steps", -2.0), fast_net()
    *_, after = rig.follows(*(sampled(FAST, controls=[control(net)], steps=4) for net in nets), in_graphs=False)
    after.assert_all_in_graphs(rig.engine)


@pytest.mark.parametrize("kind", WITHOUT_ATTENTION)
def test_meddling_with_a_vae_between_two_calls(rig, kind):
    workflow = decoded_thrice(sampled(), node.VaeSpeedup(vae=checkpoint()[2]), kind, -3.0)
    (run,) = rig.follows(workflow, dtype=vae_dtype(), in_graphs=False)
    before, during, after = run.value
    assert run.vae.replays and distance(during, before) > 4 * distance(run.value, rig.stock(workflow).value)
    assert distance(after, before) == 0


def regional_lora(last):
    """A LoRA on one conditioning. ComfyUI takes it off at each keyframe, and calls no callback."""
    frames = node.CreateHookKeyframesInterpolated(strength_start=1.0, strength_end=last, keyframes_count=10)
    hooks = node.SetHookKeyframes(hooks=node.CreateHookLoraModelOnly(lora_name="a.safetensors"), hook_kf=frames)
    conds = {"positive": text("a house"), "negative": text("fog"), "positive_NEW": text("a cat")}
    both = node.PairConditioningSetPropertiesAndCombine(**conds, negative_NEW=text("fog"), hooks=hooks)
    return {"positive": both[0], "negative": both[1]}


@pytest.mark.every_engine
def test_a_regional_lora_with_keyframes_stays_in_its_region(rig):
    rig.follows(*(sampled(FAST, **regional_lora(last), steps=4) for last in (0.2, 3.0)))


def controlled(edit, amount, before):
    net = stock_net() if before else fast_net()
    net = with_edited_control_model(net, edit, amount) if amount else net
    return node.ControlnetSpeedup(control_net=net) if before else net


def edited_vae(edit, amount, before):
    vae = checkpoint()[2] if before else node.VaeSpeedup(vae=checkpoint()[2])
    vae = with_edited_network(vae, edit, amount) if amount else vae
    return node.VaeSpeedup(vae=vae) if before else vae


on_either_side = pytest.mark.parametrize("before", [True, False], ids=["before our node", "after it"])


@on_either_side
@pytest.mark.parametrize("edit", EDITS)
def test_a_controlnet_that_is_copied_and_edited(rig, edit, before):
    workflows = [sampled(FAST, controls=[control(controlled(edit, amount, before))]) for amount in (0, -2.0, 0)]
    assert all(run.controlnet.replays for run in rig.follows(*workflows, in_graphs=False))


@on_either_side
@pytest.mark.parametrize("edit", EDITS)
def test_a_vae_that_is_copied_and_edited(rig, edit, before):
    workflows = [node.VAEDecode(samples=sampled(), vae=edited_vae(edit, amount, before)) for amount in (0, -2.0, 0)]
    assert all(run.vae.replays for run in rig.follows(*workflows, dtype=vae_dtype(), in_graphs=False))


@pytest.mark.every_engine
def test_edits_after_our_nodes_on_every_engine(rig):
    latent = sampled(FAST, controls=[control(controlled("class", -2.0, False))])
    workflow = node.VAEDecode(samples=latent, vae=edited_vae("child", -2.0, False))
    plain = node.VAEDecode(samples=latent, vae=checkpoint()[2])
    (run,) = rig.follows(workflow, baseline=plain, dtype=vae_dtype(), in_graphs=False)
    assert run.controlnet.replays and run.vae.replays


def drawn(draw):
    def amount():
        return draw.choice([-1.0, 0.5])

    def chain(kinds, *others):
        steps = [meddling(kind, draw.choice(TIMES), amount()) for kind in draw.sample(kinds, draw.randrange(3))]
        steps += [FAST, *others]
        draw.shuffle(steps)
        return steps

    def edit():
        return draw.choice(EDITS), draw.choice([0, -1.0]), draw.random() < 0.5

    subject = draw.choice(["unet", "unet", "controlnet", "vae", "transformer", "transformer"])
    size = draw.choice(SIZES)
    if subject == "transformer":
        family = draw.choice(["flux", "z_image", "qwen_image", "cosmos", "sd3"])
        return drawn_by(family, resident, IN_FP32, *chain(list(ANYWHERE)), size=size)
    if subject == "vae":
        return decoded_thrice(sampled(size=size), edited_vae(*edit()), draw.choice(list(WITHOUT_ATTENTION)), amount())
    if subject == "controlnet":
        net = meddled_control(controlled(*edit()), draw.choice(list(ANYWHERE)), draw.choice(TIMES), amount())
        return sampled(FAST, size=size, controls=[control(net)])
    conds = regional_lora(abs(amount()) / 2) if draw.random() < 0.1 else {}
    return sampled(*chain(KINDS, *[sag()] * (draw.random() < 0.3)), size=size, **conds)


@pytest.mark.parametrize("first", range(0, SEQUENCES, 6))
def test_random_meddling(rig, first):
    """Six sequences share their engine, so each starts from what the others have left.

    The fp32 references run first, because they make ComfyUI load its models again.
    """
    queues = []
    for seed in range(first, min(first + 6, SEQUENCES)):
        draw = random.Random(seed)
        for number, workflow in enumerate([drawn(draw) for _ in range(3)]):
            queues.append(((seed, number), workflow, draw.random() < 0.3, rig.reference(workflow)))
    replays = 0
    for label, workflow, is_interrupted, reference in queues:
        stock = rig.stock(workflow)
        with interruptions() if is_interrupted else contextlib.nullcontext():
            ours = rig.ours(workflow)
        limit = error_limit(stock.value, reference.value, error_floor())
        assert distance(ours.value, reference.value) <= limit, (label, ours.lines)
        assert ours.calls == stock.calls, (label, ours.lines)
        replays += sum(report.replays for report in ours.reports)
    assert replays
    assert_no_network_is_left(rig)


def assert_no_network_is_left(rig):
    rig.comfyui.free_memory()
    for _ in range(2):
        gc.collect()
    assert not NETWORKS


@pytest.mark.parametrize("kind", ["hooks_that_know_their_network", "a_closure_over_the_network"])
@pytest.mark.every_engine
def test_a_network_that_its_own_blocks_refer_to_is_freed(rig, kind):
    net = meddled_control(fast_net(), kind, "later steps", -1.0)
    workflows = [sampled(FAST, meddling(kind, "later steps"), controls=[control(net)])]
    workflows += [drawn_by("flux", resident, FAST, meddling(kind))] * (rig.engine == "cuda")
    for workflow in workflows:
        assert rig.ours(workflow).unet.replays and NETWORKS
        assert_no_network_is_left(rig)
