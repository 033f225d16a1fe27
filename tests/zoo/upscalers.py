"""Every architecture that spandrel loads, with the arguments of a tiny model and, for some, of the published one."""

import importlib
from typing import Any, NamedTuple


class Upscaler(NamedTuple):
    tiny: dict[str, Any]
    full: dict[str, Any] | None = None
    path: str = ""
    """The model's `package.Class` under `spandrel.architectures`. By default both are the entry's name."""


def _swin_args(dim: int, depth: int, stages: int, heads: int, **more: Any) -> dict[str, Any]:
    return {"embed_dim": dim, "depths": [depth] * stages, "num_heads": [heads] * stages, **more}


def _dat_args(dim: int, depth: int, stages: int, heads: int, **more: Any) -> dict[str, Any]:
    return {"embed_dim": dim, "depth": [depth] * stages, "num_heads": [heads] * stages, **more}


_SMALL = {"img_size": 16, "window_size": 4, "upscale": 2, "mlp_ratio": 2.0}
_LARGE = {"upscale": 4, "mlp_ratio": 2.0, "upsampler": "pixelshuffle"}
_RGB = {"num_in_ch": 3, "num_out_ch": 3}
_UNET = {"nc": [16, 16, 32, 32], "nb": 2}

UPSCALERS = {
    "ATD": Upscaler(_swin_args(32, 2, 2, 2, **_SMALL, category_size=16, num_tokens=8, upsampler="pixelshuffledirect")),
    "CRAFT": Upscaler(_swin_args(48, 2, 2, 6, upscale=2)),
    "Compact": Upscaler({"num_feat": 32, "num_conv": 2, "upscale": 2}, {"num_conv": 32}),
    "DAT": Upscaler(
        _dat_args(64, 4, 2, 2, img_size=16, upsampler="pixelshuffledirect"),
        _dat_args(180, 6, 6, 6, split_size=[8, 32], upscale=4),
    ),
    "DCTLSA": Upscaler({"nf": 20, "upscale": 2}),
    "DITN": Upscaler({"dim": 16, "ITL_blocks": 2, "SAL_blocks": 2, "upscale": 2}),
    "DRCT": Upscaler(_swin_args(32, 2, 2, 2, **_SMALL, gc=16, upsampler="pixelshuffle")),
    "DRUNet": Upscaler({"in_nc": 4, "out_nc": 3, **_UNET}),
    "DnCNN": Upscaler({"in_nc": 3, "out_nc": 3, "nb": 17, "act_mode": "R"}),
    "ESRGAN": Upscaler({"num_filters": 32, "num_blocks": 2}, {}),
    "FBCNN": Upscaler({"nc": [16, 16, 32, 512], "nb": 4}),
    "FDAT": Upscaler({"scale": 2, "embed_dim": 32, "num_groups": 2, "depth_per_group": 1, "mid_dim": 16}),
    "FFTformer": Upscaler({"dim": 8, "num_blocks": [1, 1, 2], "num_refinement_blocks": 1}),
    "GRL": Upscaler(
        {"img_size": 16, "embed_dim": 24, "depths": [2, 2], "num_heads_window": [2, 2], "num_heads_stripe": [2, 2]}
    ),
    "HAT": Upscaler(
        _swin_args(64, 2, 2, 2, **_SMALL, squeeze_factor=4), _swin_args(180, 6, 6, 6, **_LARGE, window_size=16)
    ),
    "HVICIDNet": Upscaler({"channels": [8, 8, 16, 32]}),
    "IPT": Upscaler({"n_feats": 8, "num_layers": 2, "scale": [2]}),
    "KBNet": Upscaler(
        {"width": 8, "middle_blk_num": 2, "enc_blk_nums": [1, 1], "dec_blk_nums": [1, 1]}, path="KBNet.KBNet_s"
    ),
    "MMRealSR": Upscaler(_RGB | {"num_feat": 32, "num_block": 2, "num_feats": [8, 8, 16, 16]}),
    "MixDehazeNet": Upscaler({"embed_dims": [8, 16, 32, 16, 8]}),
    "MoESR": Upscaler({"scale": 2, "dim": 16, "n_blocks": 2, "n_block": 2, "expansion_factor": 2.0}),
    "MoSR": Upscaler({"upscale": 2, "n_block": 2, "dim": 16}),
    "NAFNet": Upscaler({"middle_blk_num": 2, "enc_blk_nums": [1], "dec_blk_nums": [1]}),
    "OmniSR": Upscaler({"num_feat": 16, "res_num": 2, "up_scale": 2}),
    "PLKSR": Upscaler({"dim": 32, "n_blocks": 2, "upscaling_factor": 2, "kernel_size": 5}),
    "RCAN": Upscaler({"scale": 2, "n_resgroups": 2, "n_resblocks": 2, "n_feats": 32}),
    "RGT": Upscaler(_dat_args(64, 4, 2, 2, split_size=[2, 4])),
    "RealCUGAN": Upscaler({}, path="RealCUGAN.UpCunet2x"),
    "RealPLKSR": Upscaler({"dim": 32, "n_blocks": 2, "upscaling_factor": 2, "kernel_size": 9}, {}, "PLKSR.RealPLKSR"),
    "RetinexFormer": Upscaler({"n_feat": 8, "stage": 1}),
    "SAFMN": Upscaler({"dim": 16, "n_blocks": 2, "upscaling_factor": 2}),
    "SAFMNBCIE": Upscaler({"dim": 16, "n_blocks": 2, "num_layers": 2}),
    "SCUNet": Upscaler({"config": [1] * 7, "input_resolution": 128}),
    "SPAN": Upscaler(_RGB | {"feature_channels": 16, "upscale": 2, "img_range": 1.0}, _RGB),
    "SeemoRe": Upscaler({"scale": 2, "num_experts": 3, "num_layers": 2, "embedding_dim": 16}),
    "SwiftSRGAN": Upscaler({"num_channels": 16, "num_blocks": 2, "upscale_factor": 2}),
    "Swin2SR": Upscaler(_swin_args(32, 2, 2, 2, **_SMALL, upsampler="pixelshuffledirect")),
    "SwinIR": Upscaler(
        _swin_args(32, 2, 2, 2, **_SMALL, upsampler="pixelshuffledirect"),
        _swin_args(180, 6, 6, 6, **_LARGE, window_size=8),
    ),
    "Uformer": Upscaler({"img_size": 128, "embed_dim": 8, "depths": [1] * 9, "num_heads": [1] * 9}),
}

UPSCALERS_NOT_BUILT = {
    "AuraSR": "spandrel detects it only at its published size, of 600 million weights",
    "GFPGAN": "it restores faces of 512x512, and spandrel detects it only at its published size",
    "LaMa": "it inpaints, and ComfyUI's loader refuses it",
    "RestoreFormer": "it restores faces of 512x512, and spandrel detects it only at its published size",
}


def load_upscaler(name: str, size: str) -> Any:
    """Returns spandrel's descriptor of a seeded model, as ComfyUI's loader would. No weight is left at zero."""
    import comfy.model_management as manager
    import comfy.model_patcher
    import spandrel
    import torch

    package, _, kind = (UPSCALERS[name].path or f"{name}.{name}").partition(".")
    build = getattr(importlib.import_module(f"spandrel.architectures.{package}"), kind)
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
        torch.manual_seed(0)
        network = build(**getattr(UPSCALERS[name], size))
        for weight in network.parameters():
            weight += torch.randn_like(weight) * (0.3 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.03)
    descriptor: Any = spandrel.ModelLoader().load_from_state_dict(network.state_dict()).eval()
    patcher = getattr(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcher)
    descriptor.patcher = patcher(descriptor.model, manager.get_torch_device(), manager.unet_offload_device())
    return descriptor
