"""SDXL with Self-Attention Guidance and a ControlNet: the workflow that the pack is made for."""

import pytest

from support.workflows import FAST, control, picture, sag


@pytest.mark.parametrize(
    "order, cfg, batch, size",
    [
        ("before", 7.0, 1, (128, 128)),
        ("after", 7.0, 1, (128, 128)),
        ("before", 1.0, 1, (128, 128)),
        ("after", 1.0, 2, (128, 128)),
        ("before", 7.0, 2, (128, 128)),
        ("after", 1.0, 1, (104, 152)),
        ("before", 7.0, 1, (104, 152)),
    ],
)
def test_sag_with_a_controlnet_gives_stocks_latent(rig, order, cfg, batch, size):
    chain = (sag(), FAST) if order == "before" else (FAST, sag())
    rest = {"controls": [control()], "cfg": cfg, "batch": batch, "size": size}
    (run,) = rig.follows(picture(*chain, **rest), baseline=picture(**rest), thresholds=True)
    assert run.unet.converted == {"SAG"} and not run.unet.opaque
    assert run.unet.replays == 6 * run.unet.blocks


@pytest.mark.every_engine
def test_a_new_prompt_seed_or_scale_builds_nothing(rig):
    def workflow(scale=1.0, **changes):
        return picture(FAST, sag(scale), controls=[control()], **changes)

    _, *later = rig.follows(
        workflow(),
        workflow(positive="a boat at sea"),
        workflow(positive="a boat at sea", seed=2),
        workflow(2.5, positive="a boat at sea", seed=2),
        thresholds=True,
    )
    assert [run.recordings for run in later] == [0, 0, 0]


def test_sag_is_added_and_removed(rig):
    runs = rig.follows(picture(FAST), picture(FAST, sag()), picture(FAST), picture(sag(), FAST), thresholds=True)
    assert [run.unet.converted for run in runs] == [set(), {"SAG"}, set(), {"SAG"}]
    assert [run.recordings for run in runs[2:]] == [0, 0]


@pytest.mark.every_engine
def test_sag_gets_the_map_of_its_own_pass_when_cond_and_uncond_run_apart(rig):
    long = "a house by the sea " * 70  # Too long to be padded into one batch with the negative prompt.
    (run,) = rig.follows(picture(FAST, sag(), positive=long), baseline=picture(positive=long), thresholds=True)
    assert run.unet.replays == 9 * run.unet.blocks
