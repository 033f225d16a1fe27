"""The diffusion transformers that have stand-ins. A file holds the network alone, for Load Diffusion Model."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TransformerArchitecture:
    family: str
    """The name of the class in `comfy.supported_models`."""
    config: dict[str, Any]
    """The model config, as ComfyUI would detect it from a file."""
    context: int
    pooled: int = 0
    """`context` and `pooled` are the feature dimensions of the text conditioning."""


def _flux(family: str, width: int, heads: int, depths: tuple[int, int], context: int, pooled: int, **rest: Any) -> Any:
    head = width // heads
    config = {
        "image_model": family.lower(), "in_channels": 16, "out_channels": 16, "patch_size": 2, "hidden_size": width,
        "num_heads": heads, "depth": depths[0], "depth_single_blocks": depths[1], "context_in_dim": context,
        "axes_dim": [head // 8, 7 * head // 16, 7 * head // 16], "theta": 10000, "mlp_ratio": 4.0, "qkv_bias": True,
    }  # fmt: skip
    return TransformerArchitecture(family, config | ({"vec_in_dim": pooled} if pooled else {}) | rest, context, pooled)


def _flux2(width: int, heads: int, depths: tuple[int, int], context: int) -> Any:
    layout = {"in_channels": 128, "out_channels": 128, "patch_size": 1, "axes_dim": [width // heads // 4] * 4}
    layers = {"mlp_ratio": 3.0, "global_modulation": True, "mlp_silu_act": True, "qkv_bias": False, "ops_bias": False}
    return _flux("Flux2", width, heads, depths, context, 0, guidance_embed=True, **layout, **layers)


def _chroma(width: int, heads: int, depths: tuple[int, int], context: int, hidden: int) -> Any:
    guidance = {"in_dim": 64, "out_dim": width, "hidden_dim": hidden, "n_layers": 5}
    return _flux("Chroma", width, heads, depths, context, 0, in_channels=64, out_channels=64, **guidance)


def _z_image(width: int, heads: int, depth: int, context: int) -> Any:
    head = width // heads
    config = {
        "image_model": "lumina2", "in_channels": 16, "patch_size": 2, "dim": width, "n_layers": depth, "n_heads": heads,
        "n_kv_heads": heads, "cap_feat_dim": context, "axes_dims": [head // 4, 3 * head // 8, 3 * head // 8],
        "axes_lens": [1536, 512, 512], "rope_theta": 256.0, "ffn_dim_multiplier": 8 / 3, "qk_norm": True,
        "z_image_modulation": True, "time_scale": 1000.0, "pad_tokens_multiple": 32,
    }  # fmt: skip
    return TransformerArchitecture("ZImage", config, context)


def _qwen_image(head: int, heads: int, depth: int, context: int) -> Any:
    config = {
        "image_model": "qwen_image", "in_channels": 64, "num_layers": depth, "attention_head_dim": head,
        "num_attention_heads": heads, "joint_attention_dim": context,
        "axes_dims_rope": (head // 8, 7 * head // 16, 7 * head // 16),
    }  # fmt: skip
    return TransformerArchitecture("QwenImage", config, context)


def _cosmos(width: int, heads: int, depth: int, context: int) -> Any:
    """Returns the Cosmos architecture, which Anima also uses, with an adapter for its text encoder."""
    config = {
        "image_model": "cosmos_predict2", "in_channels": 16, "out_channels": 16, "patch_spatial": 2,
        "model_channels": width, "num_heads": heads, "num_blocks": depth, "crossattn_emb_channels": context,
        "max_img_h": 240, "max_img_w": 240, "max_frames": 128, "pos_emb_cls": "rope3d", "use_adaln_lora": True,
        "adaln_lora_dim": 256, "patch_temporal": 1,
    }  # fmt: skip
    return TransformerArchitecture("CosmosT2IPredict2", config, context)


def _sd3(depth: int, with_self_attention: int, context: int, pooled: int) -> Any:
    embedder = {"target": "torch.nn.Linear", "params": {"in_features": context, "out_features": 64 * depth}}
    config = {
        "in_channels": 16, "out_channels": 16, "patch_size": 2, "depth": depth, "input_size": None, "qk_norm": "rms",
        "adm_in_channels": pooled, "context_embedder_config": embedder, "pos_embed_scaling_factor": None,
        "num_patches": (8 * depth) ** 2, "pos_embed_max_size": 8 * depth,
        "x_block_self_attn_layers": list(range(with_self_attention)),
    }  # fmt: skip
    return TransformerArchitecture("SD3", config, context, pooled)


TRANSFORMERS: dict[str, dict[str, TransformerArchitecture]] = {
    "flux": {
        "full": _flux("Flux", 3072, 24, (19, 38), 4096, 768, guidance_embed=True),
        "tiny": _flux("Flux", 64, 2, (2, 2), 32, 32, guidance_embed=True),
    },
    "flux2": {"full": _flux2(3072, 24, (5, 20), 7680), "tiny": _flux2(64, 2, (2, 2), 32)},
    "chroma": {"full": _chroma(3072, 24, (19, 38), 4096, 5120), "tiny": _chroma(64, 2, (19, 38), 32, 32)},
    "z_image": {"full": _z_image(3840, 30, 30, 2560), "tiny": _z_image(256, 8, 2, 32)},
    "qwen_image": {"full": _qwen_image(128, 24, 60, 3584), "tiny": _qwen_image(32, 2, 2, 32)},
    "cosmos": {"full": _cosmos(2048, 16, 28, 1024), "tiny": _cosmos(64, 2, 2, 32)},
    "sd3": {"full": _sd3(24, 13, 4096, 2048), "tiny": _sd3(2, 1, 32, 32)},
}


def conditioning(architecture: TransformerArchitecture, tokens: int, seed: int, **extras: Any) -> list[Any]:
    """Returns conditioning made of seeded noise, in place of a text encoder's output."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    context = torch.randn(1, tokens, architecture.context, generator=generator)
    pooled = torch.randn(1, architecture.pooled, generator=generator) if architecture.pooled else None
    return [[context, {"pooled_output": pooled, **extras}]]
