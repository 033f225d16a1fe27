"""PAG's extra pass reuses the ControlNet's and the encoder's results, unless anything that made them has changed."""

import itertools
from contextlib import ExitStack

import pytest
import torch

from onediff_comfy.host import memory
from onediff_comfy.host.models.repeats import repeats
from support.meddling import CHANGES
from support.third_party import resident
from support.workflows import FAST, control, custom_node, fast_net, image, lora, node, patch, picture, sag, stock_net

PAG = patch("PerturbedAttentionGuidance", scale=5.0)


@pytest.mark.parametrize("settings", [{}, {"batch": 2}, {"cfg": 1.0}], ids=["one picture", "two", "cfg 1"])
def test_the_extra_pass_reuses_the_controlnet_and_the_encoder(rig, settings):
    workflow = picture(FAST, PAG, controls=[control(strength=0.6)], **settings)
    (first,) = rig.follows(workflow, baseline=picture(controls=[control(strength=0.6)], **settings))
    again = rig.ours(workflow)
    assert first.unet.reused == first.controlnet.reused == again.unet.reused == again.controlnet.reused == 3
    assert again.unet.replays < 6 * again.unet.blocks and again.controlnet.replays <= 3 * again.controlnet.blocks
    assert torch.equal(first.value, again.value) and not repeats._kept


def test_it_follows_a_lora_a_prompt_and_a_hint_for_each_picture(rig):
    hints = node.ImageBatch(image1=image(), image2=image(inverted=True))
    runs = rig.follows(
        picture(FAST, PAG),
        picture(lora("a"), FAST, PAG),
        picture(lora("a"), FAST, PAG, positive="a boat at sea"),
        picture(FAST, PAG, patch("FreeU_V2"), controls=[control(hint=hints)], batch=2),
    )
    assert all(run.unet.reused == 3 for run in runs)


def test_one_net_with_two_hints_gives_each_its_own_residuals(rig):
    twice = [control(strength=0.6), control(hint=image(inverted=True), strength=0.9)]
    rig.follows(picture(FAST, PAG, controls=twice), baseline=picture(PAG, controls=twice[:1]))


@pytest.mark.parametrize(
    "workflow",
    [
        picture(FAST, sag()),
        picture(FAST, PAG, controls=[control(stock_net("t2i"), strength=2.0)]),
        picture(FAST, PAG, patch("PatchModelAddDownscale", block_number=1, end_percent=1.0)),
        picture(FAST, PAG, negative="fog " * 100),
    ],
    ids=["no PAG", "residuals in the encoder", "a patch in the encoder", "a padded prompt"],
)
def test_nothing_is_reused_with(rig, workflow):
    (run,) = rig.follows(workflow, baseline=picture(), thresholds=True)
    assert run.unet.reused == 0


def test_nothing_is_kept_on_a_full_card(rig, monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_FOR_KEPT_RESULTS", float("inf"))
    (run,) = rig.follows(picture(FAST, PAG, controls=[control()]), baseline=picture(controls=[control()]))
    assert run.unet.reused == run.controlnet.reused == 0 < run.unet.joined


def _first_convolution(network):
    return network.input_blocks[0][0]


def _attribute(network, undo):
    _first_convolution(network).padding_mode = "circular"
    undo.callback(setattr, _first_convolution(network), "padding_mode", "zeros")


def _hook(network, undo):
    undo.enter_context(_first_convolution(network).register_forward_hook(lambda module, args, result: -result))


def _weight(network, undo):
    weight = _first_convolution(network).weight
    undo.callback(setattr, weight, "data", weight.data)
    weight.data = -weight.data


def _function(network, undo):
    undo.enter_context(CHANGES["gelu"](network, -1.0))


EDITS = {edit.__name__: edit for edit in (_attribute, _hook, _weight, _function)}


@custom_node
def changed_for_one_pass(model, edit, when, net=None):
    """`when` counts the passes of the run, two to a step."""

    def one_pass(executor, base, conds, x, *args):
        with ExitStack() as undo:
            if next(passes) == when:
                if edit == "latent":
                    x = x.flip(-1)
                else:
                    EDITS[edit](net.control_model if net else base.diffusion_model, undo)
            return executor(base, conds, x, *args)

    def sample(executor, *args):
        nonlocal passes
        passes = itertools.count()
        return executor(*args)

    clone, passes = model.clone(), None
    clone.add_wrapper("calc_cond_batch", one_pass)
    clone.add_wrapper("sampler_sample", sample)
    return clone


@pytest.mark.parametrize("when", [1, 6, 7], ids=["the first extra pass", "a main pass", "a captured extra pass"])
@pytest.mark.parametrize("edit", [*EDITS, "latent"])
def test_a_change_to_the_unet_between_the_two_passes(rig, edit, when):
    workflow = picture(resident, FAST, PAG, lambda model: changed_for_one_pass(model, edit, when), steps=4)
    (run,) = rig.follows(workflow, baseline=picture(PAG, steps=4), in_graphs=False)
    assert run.unet.reused < 4 and (run.unet.reused or when == 1)


@pytest.mark.parametrize("edit", ["_attribute", "_hook", "latent"])
def test_a_change_to_the_controlnet_between_the_two_passes(rig, edit):
    chain = FAST, PAG, lambda model: changed_for_one_pass(model, edit, 5, stock_net())
    workflow = picture(*chain, controls=[control(fast_net())])
    (run,) = rig.follows(workflow, baseline=picture(PAG, controls=[control()]), in_graphs=False)
    assert run.controlnet.reused == 2
