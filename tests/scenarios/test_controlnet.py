import itertools

import pytest
import torch

from support.adapters import draw, weights_for
from support.rig import has_dynamic_vram
from support.third_party import resident
from support.workflows import FAST, control, custom_node, fast_net, image, lora, node, picture, stock_net, text

PLAIN = picture(FAST)


def controlled(*controls, **rest):
    return picture(FAST, controls=controls, **rest)


@pytest.mark.every_engine
def test_strength_range_hint_and_prompt_take_effect_with_no_build(rig):
    other = image(inverted=True)
    _, *later = rig.follows(
        controlled(control()),
        controlled(control(strength=0.3)),
        controlled(control(end_percent=0.5)),
        controlled(control(start_percent=0.5)),
        controlled(control(start_percent=0.5, hint=other)),
        controlled(control(start_percent=0.5, hint=other), positive="a boat at sea"),
        PLAIN,
        baseline=PLAIN,
    )
    assert not any(run.recordings for run in later)
    assert later[1].controlnet.replays == later[1].controlnet.blocks


def test_many_strengths_build_nothing(rig):
    strengths = [0.1, 1.0, 0.2, 1.1, 0.3, 1.2, 0.4, 1.3]
    _, *later = rig.follows(*(controlled(control(strength=strength), steps=1) for strength in strengths))
    assert not any(run.recordings for run in later)


def test_a_controlnet_is_sped_up_under_a_stock_unet_and_the_reverse(rig):
    rig.follows(picture(controls=[control()]), controlled(control(stock_net(), strength=0.3)), baseline=PLAIN)


def test_a_chain_of_two_nets(rig):
    second = control(fast_net("tiny_controlnet_b"), image(inverted=True), strength=0.7)
    _, run = rig.follows(controlled(control()), controlled(control(), second))
    assert [report.model for report in run.reports].count("ControlNet") == 2 and run.recordings == 0


@pytest.mark.parametrize("second", [fast_net(), stock_net()], ids=["both sped up", "one stock"])
def test_one_net_used_twice_with_two_hints(rig, second):
    twice = controlled(control(strength=0.6), control(second, image(inverted=True), strength=0.9))
    rig.follows(twice, baseline=controlled(control(strength=0.6), control(strength=0.9)))


def test_a_net_on_the_positive_side_alone(rig):
    positive = node.ControlNetApply(conditioning=text("a house"), control_net=fast_net(), image=image())
    rig.follows(picture(FAST, positive=positive), baseline=PLAIN)


def test_a_hint_for_each_picture_of_a_batch(rig):
    hints = node.ImageBatch(image1=image(), image2=image(inverted=True))
    rig.follows(controlled(control(), batch=2), controlled(control(hint=hints), batch=2))


@pytest.mark.every_engine
def test_a_control_lora_follows_the_unets_lora(rig):
    net = fast_net("control_lora")
    _, *later = rig.follows(
        controlled(control(net)),
        controlled(control(net, strength=0.4)),
        # Under dynamic VRAM, stock builds a Control-LoRA from weights that lack the LoRA.
        picture(resident, FAST, lora("conv"), controls=[control(net, strength=0.4)]),
        baseline=PLAIN,
        in_graphs=not has_dynamic_vram(),  # There its weights stay in RAM.
    )
    assert has_dynamic_vram() or not any(run.recordings for run in later)


def test_a_t2i_adapter_stays_stock_and_says_so(rig):
    adapter = control(fast_net("t2i"), strength=2.0)
    (run,) = rig.follows(controlled(adapter), baseline=PLAIN, in_graphs=False)
    assert "T2I adapter" in run.controlnet.line() and run.controlnet.engine == "stock"
    assert run.unet.in_graphs == run.unet.blocks > 0
    rig.follows(controlled(control(stock_net("t2i"), strength=2.0), control()), baseline=controlled(adapter))


@custom_node
def fp32_residuals():
    """A ControlNet that returns fp32 residuals for only some input blocks, as a T2I adapter does."""
    from comfy.controlnet import ControlBase

    class Residuals(ControlBase):
        def get_control(self, x, *_):
            height, width = x.shape[2:]
            first, fourth = (
                16 * draw("first", 1, 32, height, width),
                16 * draw("fourth", 1, 64, height // 2, width // 2),
            )
            residuals = [None, None, fourth.to(x.device), None, None, first.to(x.device)]
            return self.control_merge({"input": residuals}, None, torch.float32)

        def copy(self):
            other = Residuals()
            self.copy_to(other)
            return other

    return Residuals()


def test_fp32_residuals_with_gaps(rig):
    _, run = rig.follows(PLAIN, controlled(control(fp32_residuals(), strength=3.0)))
    assert run.recordings == 0


@custom_node
def union_net():
    """Builds a union ControlNet. ComfyUI hard-codes its extra layers at 320 channels, so narrow ones replace them."""
    import comfy.model_management as manager
    import comfy.ops
    from comfy.cldm import cldm
    from comfy.controlnet import ControlNet

    from onediff_comfy.runner.standins import loading, parse

    architecture = parse("tiny_controlnet.safetensors").architecture
    config = loading.model_class(architecture)(architecture.unet_config()).unet_config
    layers = {"dtype": manager.unet_dtype(), "operations": comfy.ops.disable_weight_init}

    def build():
        network = cldm.ControlNet(hint_channels=3, union_controlnet_num_control_type=6, **config | layers)
        network.task_embedding = torch.nn.Parameter(torch.empty(6, 32, dtype=layers["dtype"]))
        network.transformer_layes = torch.nn.Sequential(cldm.ResBlockUnionControlnet(32, 2, **layers))
        network.spatial_ch_projs = layers["operations"].Linear(32, 32, dtype=layers["dtype"])
        return network

    network = build()
    network.load_state_dict({name: weight.to(layers["dtype"]) for name, weight in weights_for(build).items()})
    return ControlNet(network, load_device=manager.get_torch_device())


@pytest.mark.every_engine
def test_union_types_on_either_side(rig):
    def typed(net, kind):
        return node.SetUnionControlNetType(control_net=net, type=kind)

    fast = node.ControlnetSpeedup(control_net=union_net())
    _, *later = rig.follows(
        controlled(control(typed(fast, "openpose"))),
        controlled(control(typed(fast, "depth"))),
        controlled(control(node.ControlnetSpeedup(control_net=typed(union_net(), "openpose")))),
        controlled(control(fast)),
        baseline=PLAIN,
    )
    assert not any(run.recordings for run in later)


@custom_node
def hint_edited_in_place(control_net, calls):
    """Edits the hint in place between calls, as tiling packs do."""

    def copy():
        clone = control_net.copy()
        get_control, counter = clone.get_control, itertools.count()

        def edit_then_get(*args):
            if str(next(counter)) in calls:
                clone.cond_hint.neg_()
            return get_control(*args)

        clone.get_control = edit_then_get
        return clone

    outer = control_net.copy()
    outer.copy = copy
    return outer


@pytest.mark.parametrize("calls", ["1234", "3"], ids=["at every call", "once its graph is captured"])
def test_a_hint_that_changes_in_mid_run(rig, calls):
    edited = control(hint_edited_in_place(fast_net(), calls))
    (run,) = rig.follows(controlled(edited, steps=5), baseline=controlled(control(), steps=5))
    assert run.controlnet.joined == 4


def test_speeding_up_is_idempotent(rig):
    twice = picture(FAST, FAST, controls=[control(node.ControlnetSpeedup(control_net=fast_net()))])
    (run,) = rig.follows(twice, baseline=PLAIN)
    assert run.unet.replays == 3 * run.unet.blocks and run.controlnet.blocks
