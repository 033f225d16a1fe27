"""The image transformers."""

from dataclasses import replace
from typing import Any

from onediff_comfy.runner.standins.transformers import TRANSFORMERS

from .entries import POOLED, TOKENS, UNPADDED, Axis, Denoiser, H, Seeded, Shape, W, images, noise, ones, stills


def _stand_in(family: str, latents: tuple[Shape, Shape]) -> Denoiser:
    architecture = TRANSFORMERS[family]["tiny"]
    return Denoiser(architecture.config, latents, conditioning=POOLED if architecture.pooled else {})


_AXES = (8, 12, 12)
"""The split of a head dimension of 32 between RoPE's time, height and width axes."""
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}
_FLUX = _stand_in("flux", images(16))
_CHROMA = _stand_in("chroma", images(16))
_Z_IMAGE = _stand_in("z_image", images(16))
COSMOS_PREDICT2 = _stand_in("cosmos", stills(16))

HUNYUAN: dict[str, Any] = {
    "hidden_size": 64, "num_heads": 2, "depth": 2, "depth_single_blocks": 2, "context_in_dim": 32, "mlp_ratio": 4.0,
    "axes_dim": list(_AXES), "theta": 256, "qkv_bias": True, "guidance_embed": True, "vec_in_dim": None, "byt5": False,
    "meanflow": False, "use_cond_type_embedding": False, "vision_in_dim": None,
}  # fmt: skip
BYT5 = {"conditioning_byt5small": noise(1, 4, 1472)}
KANDINSKY: dict[str, Any] = {
    "model_dim": 64, "ff_dim": 128, "time_dim": 32, "in_text_dim": 32, "in_text_dim2": 32, "num_visual_blocks": 2,
    "axes_dims": _AXES,
}  # fmt: skip

# PixArt divides by zero on a latent of 32 or smaller.
_PIXART = Denoiser({"hidden_size": 64, "depth": 2, "num_heads": 2, "caption_channels": 32}, images(4, 5))
# The second half of the blocks takes skip connections from the first.
_HUNYUAN_DIT = Denoiser(
    {"hidden_size": 64, "depth": 4, "num_heads": 2, "text_states_dim": 32, "text_states_dim_t5": 128,
     "text_len": TOKENS, "text_len_t5": 8},
    images(4),
    conditioning=UNPADDED | {"conditioning_mt5xl": noise(1, 8, 128), "attention_mask_mt5xl": Seeded((1, 8), "mask")},
)  # fmt: skip
_PIXEL_DIT = Denoiser(
    {"hidden_size": 64, "num_groups": 2, "pixel_attn_hidden_size": 64, "pixel_num_groups": 2, "patch_depth": 2,
     "txt_embed_dim": 32},
    images(3, 8),
)  # fmt: skip
_OMNIGEN = {"hidden_size": 128, "num_layers": 2, "num_attention_heads": 4, "num_kv_heads": 2, "axes_dim_rope": _AXES,
            "timestep_scale": 1000.0}  # fmt: skip

IMAGE: dict[str, Denoiser] = {
    "Flux": _FLUX,
    "FluxSchnell": _FLUX.but(guidance_embed=False),
    "FluxInpaint": _FLUX.but({"concat_latent_image": noise(1, 16, H, W)}, in_channels=96),
    "LongCatImage": _FLUX.but(guidance_embed=False, vec_in_dim=None),
    "Flux2": _stand_in("flux2", images(128)),
    "Chroma": _CHROMA,
    "ChromaRadiance": replace(
        _CHROMA.but(
            image_model="chroma_radiance", in_channels=3, out_channels=3, patch_size=8, nerf_hidden_size=16,
            nerf_mlp_ratio=2, nerf_depth=2, nerf_max_freqs=4, nerf_tile_size=512, nerf_final_head_type="conv",
            nerf_embedder_dtype=None,
        ),
        latents=images(3, 4),
    ),
    "SD3": _stand_in("sd3", images(16)),
    "Lumina2": Denoiser(
        {"in_channels": 16, "dim": 128, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "qk_norm": True,
         "cap_feat_dim": 32, "axes_dims": _AXES, "axes_lens": (300, 512, 512)},
        images(16), conditioning=UNPADDED,
    ),
    "ZImage": _Z_IMAGE,
    "ZImagePixelSpace": replace(
        _Z_IMAGE.but(
            image_model="zimage_pixel", in_channels=3, patch_size=8, decoder_in_channels=192, decoder_hidden_size=64,
            decoder_num_res_blocks=2,
        ),
        latents=images(3, 4),
    ),
    "QwenImage": _stand_in("qwen_image", stills(16)),
    "MageFlow": Denoiser(_HEADS | {"joint_attention_dim": 32, "axes_dims_rope": _AXES}, images(128)),
    "CosmosT2IPredict2": COSMOS_PREDICT2,
    "Anima": replace(
        COSMOS_PREDICT2.but({"t5xxl_ids": Seeded((TOKENS,), "tokens"), "t5xxl_weights": ones(TOKENS)},
                            image_model="anima"),
        overrides={"ldm.anima.model.LLMAdapter":
                   {"source_dim": 32, "target_dim": 32, "model_dim": 32, "num_layers": 2, "num_heads": 2}},
    ),
    "Krea2": Denoiser(
        {"features": 128, "heads": 4, "kvheads": 2, "layers": 2, "txtdim": 32, "txtlayers": 3, "txtheads": 2,
         "txtkvheads": 2},
        stills(16), (1, TOKENS, 3 * 32),
        full=Denoiser({"layers": 5}, ((1, 16, 1, 128, 128), (1, 16, 1, 96, 128)), (1, 128, 12 * 2560)),
    ),
    "AuraFlow": Denoiser(
        {"dim": 64, "n_layers": 4, "n_double_layers": 2, "n_heads": 2, "global_conddim": 64, "cond_seq_dim": 32},
        images(4),
    ),
    "PixArtAlpha": _PIXART.but({"width": 512, "height": 512}, hidden_size=96, num_heads=3, micro_condition=True),
    "PixArtSigma": _PIXART.but(micro_condition=False),
    "HunyuanDiT": _HUNYUAN_DIT,
    "HunyuanDiT1": _HUNYUAN_DIT.but(size_cond=True, use_style_cond=True),
    "HunyuanImage21": Denoiser(
        HUNYUAN | {"in_channels": 64, "out_channels": 64, "patch_size": [1, 1], "axes_dim": [16, 16], "byt5": True},
        images(64), conditioning=BYT5,
    ),
    "HunyuanImage21Refiner": Denoiser(
        HUNYUAN | {"in_channels": 128, "out_channels": 64, "patch_size": [1, 1, 1], "meanflow": True},
        stills(64), conditioning={"concat_latent_image": noise(1, 32, 1, H, W)}, starts_empty=True,
    ),
    "HiDream": Denoiser(
        _HEADS | {"num_single_layers": 2, "patch_size": 2, "in_channels": 16, "out_channels": 16, "text_emb_dim": 32,
                  "caption_channels": [32, 32], "axes_dims_rope": (16, 8, 8), "llama_layers": [0, 1, 2, 2]},
        images(16), conditioning=POOLED | {"conditioning_llama3": noise(1, 3, TOKENS, 32)},
    ),
    "HiDreamO1": Denoiser(
        {"text_config_overrides": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 32,
                                   "num_attention_heads": 2, "num_key_value_heads": 1, "rope_dims": [6, 5, 5]},
         "vision_config_overrides": {"hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "depth": 2}},
        images(3, 16), conditioning={"text_input_ids": Seeded((1, TOKENS), "tokens")},
    ),
    "PixelDiTT2I": _PIXEL_DIT,
    "PiD": _PIXEL_DIT.but(
        {"lq_latent": noise(1, 16, Axis(-2, 1 / 32), Axis(-1, 1 / 32)), "degrade_sigma": ones(1)},
        lq_hidden_dim=32, lq_num_res_blocks=2,
    ),
    "Omnigen2": Denoiser(_OMNIGEN | {"text_feat_dim": 32}, images(16), conditioning=UNPADDED),
    "Boogu": Denoiser(
        _OMNIGEN | {"instruction_feat_dim": 32, "num_double_stream_layers": 2}, images(16), conditioning=UNPADDED
    ),
    "Lens": Denoiser(_HEADS | {"enc_hidden_dim": 32, "axes_dims_rope": _AXES}, images(128), (1, TOKENS, 4 * 32)),
    "Ideogram4": Denoiser(
        _HEADS | {"intermediate_size": 128, "adaln_dim": 32, "llm_features_dim": 32, "mrope_section": [6, 5, 5]},
        images(128),
    ),
    "JoyImage": Denoiser(
        {"hidden_size": 64, "num_attention_heads": 2, "num_layers": 2, "text_dim": 32, "rope_dim_list": list(_AXES)},
        stills(16), conditioning={"reference_latents": [noise(1, 16, 1, H, W)]},
    ),
    "Kandinsky5Image": Denoiser(KANDINSKY | {"rope_scale_factor": (1.0, 1.0, 1.0)}, images(16), conditioning=POOLED),
    "ErnieImage": Denoiser(
        {"hidden_size": 64, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 128, "text_in_dim": 32,
         "rope_axes_dim": _AXES},
        images(128),
    ),
}  # fmt: skip
