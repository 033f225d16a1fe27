"""Unknown patches are called as often as in stock, with the same options and layouts."""

import pytest
import torch

from onediff_comfy.runner.errors import NodeError
from support.rig import CALLS
from support.third_party import PATCHES, foreign, note
from support.workflows import FAST, control, custom_node, node, picture, sag, text

PLAIN = picture(FAST)


@pytest.mark.parametrize("kind", PATCHES)
def test_a_foreign_patch_on_either_side_follows_its_value(rig, kind):
    first, second = rig.follows(picture(FAST, foreign(kind)), picture(foreign(kind, 2.0), FAST), baseline=PLAIN)
    assert first.calls and second.recordings == 0


@pytest.mark.every_engine
def test_all_patches_at_once_with_sag_and_a_controlnet(rig):
    patches = [foreign(kind, 0.5) for kind in PATCHES if kind not in ("keeps_state", "changes_shapes")]
    workflow = picture(*patches[::2], FAST, sag(), *patches[1::2], controls=[control()], steps=2)
    (run,) = rig.follows(workflow, baseline=PLAIN, thresholds=True)
    assert run.unet.converted == {"SAG"} and run.unet.opaque


@custom_node
def patch_as_hook(amount):
    """Builds a hook whose patch is on no patcher, and arrives only with the calls for one cond."""
    import comfy.hooks

    def scale(x, options):
        note("attn2 output", options, x)
        return x * amount

    hooks = comfy.hooks.HookGroup()
    patches = {"patches": {"attn2_output_patch": [scale]}}
    hooks.add(comfy.hooks.TransformerOptionsHook(patches, comfy.hooks.EnumHookScope.HookedOnly))
    return hooks


def test_a_patch_that_comes_with_one_cond(rig):
    def workflow(amount):
        positive = node.ConditioningSetProperties(cond_NEW=text("a house"), hooks=patch_as_hook(amount))
        return picture(FAST, positive=positive)

    first, second = rig.follows(workflow(0.0), workflow(-1.0), baseline=PLAIN)
    assert first.calls and first.unet.opaque == {"scale"} and second.recordings == 0


@custom_node
def ever_longer_keys(model):
    def longer(q, k, v, options):
        note("attn1", options, q, k, v)
        if options["block"] == ("middle", 0):
            k = v = torch.cat([k, 3 + k[:, : 1 + int(6 * options["sigmas"][0])]], dim=1)
        return q, k, v

    clone = model.clone()
    clone.set_model_attn1_patch(longer)
    return clone


def test_a_patch_with_ever_new_shapes_builds_nothing_more(rig):
    rig.follows(picture(FAST, ever_longer_keys, steps=3), baseline=picture(steps=3))
    (run,) = rig.follows(picture(FAST, ever_longer_keys, steps=7), baseline=picture(steps=7))
    assert run.recordings == 0


def test_an_engine_that_builds_per_size_stops_at_ever_new_shapes_without_harming_other_patches(
    rig, engine_in_use, monkeypatch
):
    monkeypatch.setattr(engine_in_use, "any_size", False)
    (run,) = rig.follows(picture(FAST, ever_longer_keys, steps=7), baseline=picture(steps=7), in_graphs=False)
    assert any("keeps changing the shapes" in why and "middle_block.1" in at for why, at in run.unet.fallbacks.items())
    assert run.unet.in_graphs > run.unet.blocks / 2
    rig.follows(picture(FAST, foreign("changes_shapes")))


@custom_node
def failing_patch(model, at_call):
    def fail(x, options):
        note("attn1 output", options, x)
        if len(CALLS) == at_call:
            raise ZeroDivisionError("the patch's own fault")
        return x

    clone = model.clone()
    clone.set_model_attn1_output_patch(fail)
    return clone


@pytest.mark.parametrize("at_call", [2, 15], ids=["while recording", "in a replay"])
@pytest.mark.every_engine
def test_a_patch_that_raises_fails_the_queue_as_in_stock(rig, at_call):
    with pytest.raises(NodeError, match="ZeroDivisionError: the patch's own fault"):
        rig.ours(picture(FAST, lambda model: failing_patch(model, at_call)))
    assert len(CALLS) == at_call
    rig.follows(picture(FAST, lambda model: failing_patch(model, 0)))


@custom_node
def layer_handler(model):
    """Takes over the calls of one layer type, as AnimateDiff does."""
    from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock

    def handle(layer, x, embedding, context, options, *_):
        result = layer(x, embedding)
        note("layer", options, x, result)
        layer.visits = getattr(layer, "visits", 0) + 1
        if layer.visits == 3:
            del layer.visits
            result = -result
        return result.view(len(x), -1).mul(1.2).view(result.shape)

    clone = model.clone()
    clone.set_model_patch((ResBlock, handle), "forward_timestep_embed_patch")
    return clone


def test_a_handler_gets_the_real_layer(rig):
    workflow = picture(FAST, layer_handler)
    if not rig.stock(workflow).calls:
        pytest.skip("this ComfyUI offers only unknown layers to a handler")
    (run,) = rig.follows(workflow, baseline=PLAIN)
    assert "test_foreign_patches.py runs each ResBlock itself" in run.unet.notes
