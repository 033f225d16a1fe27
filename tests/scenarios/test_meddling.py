"""Functions that are replaced and modules that are edited, at any time and on either side of our nodes."""

import os
import random

import pytest

from support.meddling import KINDS, TIMES, meddling, with_changed_decoder, with_wrapped_control_model
from support.rig import distance, tolerance, vae_dtype
from support.third_party import resident
from support.workflows import FAST, checkpoint, control, node, picture, sag, stock_net

SEQUENCES = int(os.environ.get("MEDDLING_SEQUENCES", 12))
SIZES = [(64, 64), (96, 64), (64, 32)]


def sampled(*chain, **settings):
    return picture(resident, *chain, **{"steps": 2} | settings)


@pytest.mark.parametrize("kind", KINDS)
def test_meddling_takes_effect_from_the_step_in_which_it_starts_until_it_ends(rig, kind):
    plain = sampled(FAST, sag())
    *_, after = rig.follows(
        plain,
        sampled(FAST, sag(), meddling(kind, "later steps")),
        sampled(meddling(kind, amount=0.5), FAST, sag(), size=SIZES[1]),
        sampled(FAST, sag(), size=SIZES[1]),
        in_graphs=False,
        thresholds=True,
    )
    after.assert_all_in_graphs(rig.engine)


@pytest.mark.parametrize("kind", ["torch_cat", "edits_the_context", "edits_its_layer"])
@pytest.mark.every_engine
def test_meddling_in_mid_run_on_every_engine(rig, kind):
    (run,) = rig.follows(sampled(FAST, meddling(kind, "later steps")), baseline=sampled(), in_graphs=False)
    assert run.unet.replays


def controlled(amount, before):
    net = stock_net() if before else node.ControlnetSpeedup(control_net=stock_net())
    net = with_wrapped_control_model(net, amount) if amount else net
    return [control(node.ControlnetSpeedup(control_net=net) if before else net)]


def decoded(latent, amount, before):
    vae = checkpoint()[2] if before else node.VaeSpeedup(vae=checkpoint()[2])
    vae = with_changed_decoder(vae, amount) if amount and before else vae
    return node.VAEDecode(samples=latent, vae=node.VaeSpeedup(vae=vae) if before else vae)


@pytest.mark.parametrize("before", [True, False], ids=["before our node", "after it"])
def test_a_wrapped_control_model(rig, before):
    workflows = [sampled(FAST, controls=controlled(amount, before)) for amount in (0, -1.0, 2.0)]
    assert all(run.controlnet.replays for run in rig.follows(*workflows, in_graphs=False))


def test_a_vae_that_is_copied_and_changed_before_our_node(rig):
    rig.follows(*(decoded(sampled(), amount, True) for amount in (0, -1.0, 1.0, 0)), dtype=vae_dtype())


def drawn(draw):
    kinds = draw.sample(KINDS, draw.randrange(3))
    chain = [meddling(kind, draw.choice(TIMES), draw.choice([-1.0, 0.5])) for kind in kinds]
    chain += [FAST, sag()] if draw.random() < 0.3 else [FAST]
    draw.shuffle(chain)
    controls = controlled(draw.choice([0, -1.0]), draw.random() < 0.5) if draw.random() < 0.2 else []
    latent = sampled(*chain, size=draw.choice(SIZES), controls=controls)
    return decoded(latent, draw.choice([0, 1.0]), True) if draw.random() < 0.1 else latent


@pytest.mark.parametrize("first", range(0, SEQUENCES, 6))
def test_random_meddling(rig, first):
    """Six sequences share their engine, so each starts from what the others have left."""
    replays = 0
    for seed in range(first, min(first + 6, SEQUENCES)):
        draw = random.Random(seed)
        for number, workflow in enumerate([drawn(draw) for _ in range(3)]):
            stock, ours = rig.stock(workflow), rig.ours(workflow)
            lines = [report.line() for report in ours.reports]
            assert distance(ours.value, stock.value) <= 3 * tolerance(vae_dtype()), (seed, number, lines)
            replays += ours.unet.replays
    assert replays
