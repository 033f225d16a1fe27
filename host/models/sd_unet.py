"""The model families of Stable Diffusion's UNet and of its ControlNet, which is built from the same parts."""

from torch import nn

from ...deploy.model.proxy import Kind
from ...deploy.report import Work
from ..needs import require
from .family import ControlFamily, Family
from .work import by_layer

_HINT = "input_hint_block"
_STAGES = ("time_embed", "input_blocks", "middle_block", "output_blocks")
_PATH = ("input_blocks", "middle_block", "output_blocks", "out")
_EMBEDDINGS = ("emb_layers", "attn2.to_k", "attn2.to_v")
_LAYERS = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm, nn.SiLU, nn.Identity, nn.Sequential, nn.ModuleList)


def unet() -> Family:
    require("comfy.controlnet", "ControlLoraOps")
    require("comfy.ldm.modules.attention", "CrossAttention FeedForward SpatialTransformer")
    from comfy.controlnet import ControlLoraOps
    from comfy.ldm.modules.attention import CrossAttention, FeedForward, SpatialTransformer
    from comfy.ldm.modules.diffusionmodules import openaimodel as sd

    blocks = (sd.ResBlock, SpatialTransformer, sd.Upsample, sd.Downsample, nn.Conv2d, ControlLoraOps.Conv2d)

    def classify(path: str, module: nn.Module) -> Kind:
        if path in ("time_embed", "label_emb", "out", _HINT) or isinstance(module, blocks):
            return Kind.BLOCK
        return Kind.CONTAINER if isinstance(module, (nn.ModuleList, sd.TimestepEmbedSequential)) else Kind.OTHER

    def is_part(module: nn.Module) -> bool:
        normalises = type(module) is nn.Sequential and isinstance(module[0], nn.GroupNorm)
        return normalises or isinstance(module, (CrossAttention, FeedForward))

    def ignores_training(module: nn.Module) -> bool:
        if isinstance(module, nn.Dropout):
            return module.p == 0
        return isinstance(module, _LAYERS) or type(module).__module__ in (sd.__name__, CrossAttention.__module__)

    def work(network: nn.Module, method: str) -> Work:
        return by_layer(network, _PATH, {sd.Downsample: 1 / 4, sd.Upsample: 4}, without_pixels=_EMBEDDINGS)

    return Family(
        "UNet",
        # A pack's object patch can give the shared network another class until the next model is loaded.
        recognises=lambda network: all(hasattr(network, name) for name in _STAGES),
        classify=classify,
        work=work,
        arguments=("x", "timesteps", "context", "y", "control", "transformer_options"),
        runs_every_step=True,
        runs_on_proxy=True,
        takes_fp8=True,
        helpers=lambda: [getattr(sd, name, None) for name in ("forward_timestep_embed", "apply_control")],
        is_part=is_part,
        ignores_training=ignores_training,
        has_skips=True,
    )


def controlnet() -> ControlFamily:
    require("comfy.controlnet", "ControlLora T2IAdapter")
    from comfy.cldm.cldm import ControlNet
    from comfy.controlnet import ControlLora, T2IAdapter

    parts = unet()
    return ControlFamily(
        "ControlNet",
        recognises=lambda network: isinstance(network, ControlNet),
        classify=parts.classify,
        work=parts.work,
        arguments=("x", "hint", "timesteps", "context", "y"),
        runs_every_step=True,
        runs_on_proxy=True,
        takes_fp8=True,
        helpers=parts.helpers,
        is_part=parts.is_part,
        ignores_training=parts.ignores_training,
        hint_block=_HINT,
        ignores_step=lambda block: all(isinstance(m, nn.SiLU) or hasattr(m, "kernel_size") for m in block.children()),
        built_from_denoiser=ControlLora,
        runs_once=T2IAdapter,
    )
