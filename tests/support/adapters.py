"""Seeded synthetic LoRAs, ControlNets and other add-on files that fit the tiny SDXL."""

import math
import zlib
from contextlib import nullcontext
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

_UNET = "model.diffusion_model."
_RANK = 4


def write_all(comfyui):
    checkpoint = load_file(comfyui.stand_in("tiny_sdxl.safetensors"))
    unet = {name.removeprefix(_UNET): weight for name, weight in checkpoint.items() if name.startswith(_UNET)}
    controlnet = load_file(comfyui.stand_in("tiny_controlnet.safetensors"))
    files = {
        "loras/a": _lora("a", unet, 2),
        "loras/b": _lora("b", unet, 2),
        "loras/conv": _lora("conv", unet, 4),
        "gligen/boxes": _gligen(unet),
        "controlnet/t2i": _t2i_adapter(),
        "controlnet/control_lora": _control_lora(unet, controlnet),
        "diffusion_models/unet": {_UNET + name: weight for name, weight in unet.items()},
        "diffusion_models/mmdit": _mmdit(),
    }
    for name, tensors in files.items():
        save_file(tensors, comfyui.models / f"{name}.safetensors")
    torch.save(_hypernetwork(), comfyui.models / "hypernetworks/style.pt")


def draw(name, *shape):
    """Returns weights seeded by `name`, scaled to keep activations near unit size and no layer at zero."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) > 1:
        return noise * math.prod(shape[1:]) ** -0.5
    return 1 + 0.1 * noise if name.endswith("weight") or not shape else 0.05 * noise


def eager_layers():
    """Returns a context in which new layers allocate weights. Under dynamic VRAM they have none until loaded."""
    import comfy

    memory = getattr(comfy, "memory_management", None)
    return patch.object(memory, "aimdo_enabled", False) if memory else nullcontext()


def weights_for(build, prefix=""):
    """Returns a seeded state dict for the module that `build` returns."""
    with eager_layers():
        shapes = build().state_dict()
    return {prefix + name: draw(prefix + name, *tensor.shape) for name, tensor in shapes.items()}


def _low_rank(seed, weight):
    rows, *rest = weight.shape
    return 0.5 * draw(seed + "up", rows, _RANK, *[1] * (len(rest) - 1)), draw(seed + "down", _RANK, *rest)


def _lora(seed, unet, ndim):
    """Returns a LoRA for every linear layer (`ndim` 2) or every convolution (`ndim` 4)."""
    tensors = {}
    for name, weight in unet.items():
        if weight.ndim == ndim:
            key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            tensors[f"{key}.lora_up.weight"], tensors[f"{key}.lora_down.weight"] = _low_rank(seed + name, weight)
    return tensors


def _control_lora(unet, controlnet):
    tensors = {"lora_controlnet": torch.zeros(1)}
    for name, weight in controlnet.items():
        if name not in unet:
            tensors[name] = weight
        elif weight.ndim > 1:
            layer = name.removesuffix(".weight")
            tensors[f"{layer}.up"], tensors[f"{layer}.down"] = _low_rank(name, weight)
    return tensors


def _hypernetwork():
    def layer(seed, width):
        return {"linear.0.weight": draw(seed, width, width), "linear.0.bias": draw(seed, width)}

    return {width: [layer("k", width), layer("v", width)] for width in (64, 128)}


def _gligen(unet):
    from comfy.gligen import GatedSelfAttentionDense, PositionNet

    tensors = weights_for(lambda: PositionNet(32, 32), "position_net.")
    for name, weight in unet.items():
        if name.endswith("transformer_blocks.0.norm1.weight"):
            fuser, width = name.replace("norm1.weight", "fuser."), len(weight)
            tensors |= weights_for(lambda width=width: GatedSelfAttentionDense(width, 32, width // 64, 64), fuser)
    return tensors


def _t2i_adapter():
    """Returns a T2I adapter. Only its middle residual fits the tiny UNet; ComfyUI skips the rest with a warning."""
    from comfy.t2i_adapter.adapter import Adapter

    return weights_for(lambda: Adapter([32, 64, 128, 128], nums_rb=2, cin=768, ksize=1, sk=True, use_conv=False))


def _mmdit():
    """Returns the weights of an SD3 transformer that fits the tiny SDXL's text encoders."""
    import comfy.ops
    from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT

    embedder = {"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}}
    sizes = {"in_channels": 16, "depth": 2, "adm_in_channels": 32, "num_patches": 256, "pos_embed_max_size": 16}
    return weights_for(
        lambda: MMDiT(None, context_embedder_config=embedder, operations=comfy.ops.disable_weight_init, **sizes)
    )
