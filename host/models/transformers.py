"""The family records of the diffusion transformers. Their blocks are redirected."""

from typing import Any

from torch import nn

from ...deploy.proxy import Kind
from ...deploy.report import Work
from .family import Family
from .work import by_layer

_PER_IMAGE = ("img_mod.", "modulation")
_TEXT = ("txt_", "add_", "context_", "cross_attn.k_proj", "cross_attn.v_proj")
"""The status leaves out the layers that see a prompt's few tokens."""


def families() -> list[Family]:
    from comfy.ldm.chroma.model import Chroma
    from comfy.ldm.cosmos import predict2
    from comfy.ldm.flux import layers as flux
    from comfy.ldm.flux.model import Flux
    from comfy.ldm.lumina import model as lumina
    from comfy.ldm.modules.diffusionmodules import mmdit
    from comfy.ldm.qwen_image import model as qwen

    return [
        _family((Flux, Chroma), (flux.DoubleStreamBlock, flux.SingleStreamBlock)),
        _family(lumina.NextDiT, lumina.JointTransformerBlock, labels=_unread(lumina.JointTransformerBlock, "layer_id")),
        _family(qwen.QwenImageTransformer2DModel, qwen.QwenImageTransformerBlock),
        _family(predict2.MiniTrainDIT, predict2.Block),
        _family(mmdit.MMDiT, mmdit.JointBlock),
    ]


def _family(networks: Any, blocks: Any, **rest: Any) -> Family:
    return Family(
        "UNet",
        recognises=lambda network: isinstance(network, networks),
        classify=lambda path, module: Kind.BLOCK if isinstance(module, blocks) else Kind.OTHER,
        work=_work,
        engines=("cuda",),
        **rest,
    )


def _unread(block: type, name: str) -> frozenset[str]:
    """The name, unless this ComfyUI's block has a method that uses it."""
    methods = [member for key, member in vars(block).items() if key != "__init__" and hasattr(member, "__code__")]
    return frozenset() if any(name in method.__code__.co_names for method in methods) else frozenset([name])


def _work(network: nn.Module, method: str) -> Work:
    stacks = [name for name, child in network.named_children() if isinstance(child, nn.ModuleList)]
    return by_layer(network, stacks, {}, without_pixels=(*_PER_IMAGE, *_TEXT))
