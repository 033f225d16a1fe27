"""Runs each kind of model block on OneFlow, and compares the result with torch's."""

import pytest
import torch
from torch import nn

from onediff_comfy.register_comfy.attention import attention

pytestmark = pytest.mark.oneflow

IMAGE, EMBEDDING, CONTEXT = (2, 32, 5, 6), (2, 16), (2, 7, 24)


class WithArguments(nn.Module):
    """Binds a block's non-tensor arguments."""

    def __init__(self, block, *args, **kwargs):
        super().__init__()
        self.block, self.args, self.kwargs = block, args, kwargs

    def forward(self, *tensors):
        result = self.block(*tensors, *self.args, **self.kwargs)
        return result[0] if isinstance(result, tuple) else result


@pytest.fixture
def agrees(run):
    def agrees(block, *shapes):
        generator = torch.Generator().manual_seed(0)
        block.eval().requires_grad_(False)
        for weight in block.parameters():
            weight.copy_(torch.randn(weight.shape, generator=generator) * weight[0].numel() ** -0.5)
        tensors = [torch.randn(shape, generator=generator) for shape in shapes]
        (found,), expected = run(block, *tensors), block(*tensors)
        return found.shape == expected.shape and (found - expected).norm() < 2e-5 * expected.norm()

    return agrees


@pytest.fixture
def unet(comfyui):
    from comfy.ldm.modules.diffusionmodules import openaimodel

    return openaimodel


def one_op_attention():
    return {"optimized_attention_override": lambda _, q, k, v, heads, *args, **kwargs: attention(q, k, v, heads)}


@pytest.mark.parametrize("options", [{"out_channels": 64}, {"use_scale_shift_norm": True, "down": True}, {"up": True}])
def test_res_block(unet, agrees, options):
    assert agrees(unet.ResBlock(32, 16, 0.0, **options), IMAGE, EMBEDDING)


@pytest.mark.parametrize("stored", [torch.float16, torch.float8_e4m3fn])
def test_res_block_with_weights_cast_on_each_call(unet, agrees, stored):
    from comfy.ops import manual_cast

    assert agrees(unet.ResBlock(32, 16, 0.0, dtype=stored, operations=manual_cast), IMAGE, EMBEDDING)


@pytest.mark.parametrize("use_linear", [True, False])
def test_spatial_transformer(unet, agrees, use_linear):
    block = unet.SpatialTransformer(32, 2, 16, depth=2, context_dim=24, use_linear=use_linear)
    assert agrees(WithArguments(block, transformer_options=one_op_attention()), IMAGE, CONTEXT)


def test_resampling_with_seamless_tiling(unet, agrees):
    down, up = unet.Downsample(32, True), unet.Upsample(32, True)
    down.op.padding_mode = up.conv.padding_mode = "circular"
    assert agrees(nn.Sequential(down, WithArguments(up, IMAGE)), IMAGE)


def test_control_lora_layers(comfyui, agrees):
    from comfy.controlnet import ControlLoraOps

    conv, linear = ControlLoraOps.Conv2d(32, 8, 3), ControlLoraOps.Linear(4, 3)
    shapes = {conv: [(8, 32, 3, 3), (8, 2, 1, 1), (2, 32, 3, 3)], linear: [(3, 4), (3, 2), (2, 4)]}
    for layer, sizes in shapes.items():
        layer.weight, layer.up, layer.down = (nn.Parameter(torch.empty(size, dtype=torch.float16)) for size in sizes)
    assert agrees(nn.Sequential(conv, linear), IMAGE)


@pytest.mark.parametrize("strategy", ["fixed", "learned_with_images"])
def test_video_res_block(unet, agrees, strategy):
    block = unet.VideoResBlock(32, 16, 0.0, video_kernel_size=[3, 1, 1], merge_strategy=strategy)
    assert agrees(WithArguments(block, 2), IMAGE, EMBEDDING)


def test_spatial_video_transformer(unet, agrees):
    options = {"ff_in": True, "use_spatial_context": True, "merge_strategy": "learned_with_images"}
    block = unet.SpatialVideoTransformer(32, 2, 16, context_dim=24, use_linear=True, **options)
    assert agrees(WithArguments(block, timesteps=2, transformer_options=one_op_attention()), IMAGE, CONTEXT)


def test_vae_blocks(comfyui, agrees):
    from comfy.ldm.modules.diffusionmodules import model as vae

    middle = vae.AttnBlock(32)
    middle.optimized_attention = vae.pytorch_attention
    resnet = vae.ResnetBlock(in_channels=32, out_channels=64, temb_channels=0)
    assert agrees(nn.Sequential(vae.Downsample(32, True), middle, resnet, vae.Upsample(64, True)), IMAGE)


def test_diffusers_blocks(agrees):
    pytest.importorskip("diffusers")
    from diffusers.models.attention_processor import Attention
    from diffusers.models.resnet import ResnetBlock2D
    from diffusers.models.transformers.transformer_2d import Transformer2DModel

    assert agrees(ResnetBlock2D(in_channels=32, out_channels=64, temb_channels=16), IMAGE, EMBEDDING)
    assert agrees(Attention(32, heads=1, dim_head=32, norm_num_groups=8, residual_connection=True), IMAGE)
    transformer = Transformer2DModel(2, 16, in_channels=32, cross_attention_dim=24)
    assert agrees(WithArguments(transformer, return_dict=False), IMAGE, CONTEXT)
