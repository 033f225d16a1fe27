"""Whatever is done to a UNet after it has run in graphs takes effect on the next call."""

import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict

from onediff_comfy.deploy.diffusers import deploy_pipeline, take_reports
from support.engines import ENGINES, make_cuda_runnable
from support.pipelines import DEVICE, TOLERANCE, distance, noise, pipeline, unet, unet_inputs


class Pair:
    """A deployed UNet and its original."""

    def __init__(self, engine):
        self.eager = pipeline()
        self.fast = deploy_pipeline(self.eager, engine)
        self.last = self.call(self.fast)

    @torch.no_grad()
    def call(self, pipe, **options):
        args, kwargs = unet_inputs()
        return pipe.unet(*args, **kwargs, **options).sample

    def assert_change_takes_effect(self, changed=True, **options):
        """Returns the reasons for which blocks fell back."""
        take_reports(self.fast)
        found, wanted = self.call(self.fast, **options), self.call(self.eager, **options)
        assert distance(found, wanted) < TOLERANCE and found.stride() == wanted.stride()
        assert (distance(self.last, wanted) > 2 * TOLERANCE) == changed
        self.last, self.report = wanted, take_reports(self.fast)["unet"]
        assert self.report.replays or self.report.fallbacks
        return "; ".join(self.report.fallbacks)


@pytest.fixture(params=ENGINES)
def pair(request, monkeypatch):
    make_cuda_runnable(monkeypatch)
    return Pair(request.param)


def lora():
    donor = unet()
    torch.manual_seed(0)
    donor.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "conv1"]))
    weights = get_peft_model_state_dict(donor).items()
    return {f"unet.{name}": noise(seed, *weight.shape) / 5 for seed, (name, weight) in enumerate(weights)}


def test_a_lora_is_loaded_scaled_fused_and_unloaded(pair):
    pair.fast.load_lora_weights(lora(), adapter_name="style")
    assert not pair.assert_change_takes_effect()
    assert not pair.assert_change_takes_effect(cross_attention_kwargs={"scale": 0.3})
    pair.fast.set_adapters("style", 0.7)
    assert not pair.assert_change_takes_effect()
    pair.fast.fuse_lora(components=["unet"], lora_scale=2.0)
    assert not pair.assert_change_takes_effect()
    pair.fast.unload_lora_weights()
    assert not pair.assert_change_takes_effect(changed=False)


def test_in_place_weight_writes_take_effect(pair):
    for name in ("conv1.weight", "attn1.to_v.weight", "attn2.to_v.weight"):
        for path, weight in pair.eager.unet.named_parameters():
            if path.endswith(name):
                weight.data.neg_()
        assert not pair.assert_change_takes_effect() and not pair.report.recordings


def test_moved_weights_take_effect(pair):
    pair.fast.unet.to("cpu").to(DEVICE, memory_format=torch.channels_last)
    pair.fast.unet.conv_in.weight.data = -pair.fast.unet.conv_in.weight.data
    assert distance(pair.call(pair.fast), pair.call(pair.eager)) < TOLERANCE < distance(pair.call(pair.fast), pair.last)
    assert not take_reports(pair.fast)["unet"].fallbacks


def test_fused_projections_stay_in_graphs(pair):
    pair.fast.unet.fuse_qkv_projections()
    assert not pair.assert_change_takes_effect(changed=False)


def test_an_unknown_attention_processor_runs_once_a_call(pair):
    class Counting(AttnProcessor2_0):
        calls = 0

        def __call__(self, *args, **kwargs):
            self.calls += 1
            return -super().__call__(*args, **kwargs)

    pair.fast.unet.set_attn_processor(processor := Counting())
    assert "Counting runs code from test_diffusers_edits.py" in pair.assert_change_takes_effect()
    assert processor.calls == 2 * len(pair.eager.unet.attn_processors) and pair.report.in_graphs
    pair.eager.unet.set_attn_processor(AttnProcessor2_0())
    assert not pair.assert_change_takes_effect()


@pytest.mark.parametrize("path", ["", "up_blocks.0", "up_blocks.0.resnets.0", "up_blocks.0.resnets.0.conv2"])
def test_a_torch_hook_sees_the_real_module_and_torchs_layout(pair, path):
    module, seen = pair.fast.unet.get_submodule(path), []

    def negate(hooked, args, output):
        tensor = output if path else output.sample
        seen.append(vars(hooked) is vars(module) and tensor.is_contiguous())
        tensor.neg_()

    with module.register_forward_hook(negate):
        assert "torch hook" in pair.assert_change_takes_effect()
    assert seen == [True, True]
    assert not pair.assert_change_takes_effect()


def test_the_unets_forward_is_replaced(pair):
    forward = pair.fast.unet.forward
    pair.fast.unet.forward = lambda sample, *args, **kwargs: forward(-sample, *args, **kwargs)
    assert "replaced forward" in pair.assert_change_takes_effect()
    pair.fast.unet.forward = forward
    assert not pair.assert_change_takes_effect()


def test_gradients_flow(pair):
    args, kwargs = unet_inputs()
    found, wanted = (
        torch.autograd.grad(pipe.unet(*args, **kwargs).sample.sum(), pipe.unet.conv_in.weight)[0]
        for pipe in (pair.fast, pair.eager)
    )
    assert distance(found, wanted) < TOLERANCE
    assert "gradients are needed" in take_reports(pair.fast)["unet"].line()


def test_hotswapped_loras_stay_in_the_same_graphs(pair):
    """With hotswapping, peft keeps each scale as a tensor in a dict, and writes to it."""
    pair.fast.enable_lora_hotswap(target_rank=8)
    pair.fast.load_lora_weights(lora(), adapter_name="style")
    assert not pair.assert_change_takes_effect()
    other = {name: -2 * weight if "lora_B" in name else weight for name, weight in lora().items()}
    pair.fast.load_lora_weights(other, adapter_name="style", hotswap=True)
    assert not pair.assert_change_takes_effect() and not pair.report.recordings
    assert not pair.assert_change_takes_effect(cross_attention_kwargs={"scale": 0.25})
    assert not pair.assert_change_takes_effect(cross_attention_kwargs={"scale": 0.75}) and not pair.report.recordings
    pair.fast.set_adapters("style", 0.5)
    assert not pair.assert_change_takes_effect()


def test_scales_that_turn_back_into_equal_numbers_are_not_shared_between_blocks(pair):
    pair.fast.enable_lora_hotswap(target_rank=4)
    pair.fast.load_lora_weights(lora(), adapter_name="style")
    scales = [module.scaling for module in pair.eager.unet.modules() if hasattr(module, "scaling")]
    for number, scale in enumerate(scales):
        scale["style"].fill_(1 + number / 32)  # With larger scales, stock in fp16 is itself 1e-2 off.
    assert not pair.assert_change_takes_effect()
    for scale in scales:
        scale["style"] = float(scale["style"])
    assert not pair.assert_change_takes_effect(changed=False)
