"""The video transformers."""

from dataclasses import replace

from .entries import POOLED, TOKENS, UNPADDED, Axis, Denoiser, H, Seeded, T, W, noise, ones, videos
from .image import BYT5, COSMOS_PREDICT2, HUNYUAN, KANDINSKY

_VISION = Seeded((1, 257, 1280), "vision")
_START = {"concat_latent_image": noise(1, 16, T, H, W)}
_START_AND_VISION = _START | {"clip_vision_output": _VISION}
_REFERENCE = {"reference_latents": [noise(1, 16, 1, H, W)]}
_CAMERA = {"camera_conditions": noise(1, 24, T, Axis(-2, 8), Axis(-1, 8))}
_HALF = (Axis(-2, 0.5), Axis(-1, 0.5))

_WAN = Denoiser({"dim": 64, "ffn_dim": 128, "num_heads": 2, "num_layers": 2, "text_dim": 32, "in_dim": 16}, videos(16))
_WAN_14B = Denoiser(
    {"dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 5, "in_dim": 16},
    ((1, 16, 21, 60, 104), (1, 16, 9, 60, 104)), (1, 512, 4096),
)  # fmt: skip
_ANIMATE = _WAN.but(_START_AND_VISION | {"pose_video_latent": noise(1, 16, Axis(-3, plus=-1), H, W)}, in_dim=36)
_SCAIL = _WAN.but(_REFERENCE | {"clip_vision_output": _VISION, "pose_video_latent": noise(1, 16, T, *_HALF)}, in_dim=20)

_LTX = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32, "cross_attention_dim": 64,
        "caption_channels": 32}  # fmt: skip
_LTX2 = {"causal_temporal_positioning": True, "use_middle_indices_grid": True, "rope_type": "split",
         "frequencies_precision": "float64", "av_ca_timestep_scale_multiplier": 1000.0}  # fmt: skip
_LTX2_PROMPT = {"unprocessed_ltxav_embeds": True, "frame_rate": 24.0}

_HUNYUAN_VIDEO = Denoiser(
    HUNYUAN | {"in_channels": 16, "out_channels": 16, "patch_size": [1, 2, 2], "vec_in_dim": 32},
    videos(16), conditioning=POOLED,
)  # fmt: skip
_HUNYUAN_VIDEO_15 = Denoiser(
    HUNYUAN | {"in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "vision_in_dim": 32, "byt5": True,
               "use_cond_type_embedding": True, "guidance_embed": False, "depth_single_blocks": 0},
    videos(32), conditioning=BYT5,
)  # fmt: skip

_COSMOS = Denoiser(
    {"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1,
     "model_channels": 64, "num_blocks": 2, "num_heads": 2, "crossattn_emb_channels": 32, "pos_emb_cls": "rope3d",
     "block_x_format": "THWBD", "affline_emb_norm": True, "use_adaln_lora": True, "adaln_lora_dim": 32,
     "extra_per_block_abs_pos_emb": True, "extra_per_block_abs_pos_emb_type": "learnable"},
    videos(16),
)  # fmt: skip
_COGVIDEO = Denoiser(
    {"num_attention_heads": 2, "attention_head_dim": 32, "time_embed_dim": 32, "text_embed_dim": 32, "num_layers": 2,
     "use_rotary_positional_embeddings": True},
    videos(16),
)  # fmt: skip

VIDEO: dict[str, Denoiser] = {
    "WAN21_T2V": replace(_WAN, full=_WAN_14B),
    "WAN21_CausalAR_T2V": _WAN,
    "WAN21_FlowRVS": _WAN,
    "WAN21_I2V": _WAN.but(_START_AND_VISION, in_dim=36),
    "WAN21_FunControl2V": _WAN.but(
        {"concat_latent_image": noise(1, 32, T, H, W), "clip_vision_output": _VISION}, in_dim=48
    ),
    "WAN21_Vace": _WAN.but(
        {"vace_frames": [noise(1, 32, T, H, W)], "vace_mask": [ones(1, 64, T, H, W)], "vace_strength": [1.0]},
        num_layers=4, vace_layers=2, vace_in_dim=96,
    ),
    "WAN21_Camera": _WAN.but(_START_AND_VISION | _CAMERA, in_dim=32),
    "WAN22_Camera": _WAN.but(_START | _CAMERA, in_dim=36),
    "WAN22_T2V": replace(_WAN.but(in_dim=48), latents=videos(48), keeps_first_frame=True),
    "WAN22_S2V": _WAN.but(
        _REFERENCE | {"audio_embed": noise(1, 25, 32, Axis(-3, 4)), "control_video": noise(1, 16, T, H, W)},
        audio_dim=32, audio_inject_layers=[0, 1],
    ),
    "WAN21_HuMo": replace(
        _WAN.but(_REFERENCE | {"audio_embed": noise(1, T, 8, 5, 32)}),
        overrides={"ldm.wan.model.AudioProjModel": {"channels": 32, "intermediate_dim": 32}},
    ),
    # There is a face adapter for every five blocks. The face encoder has one size, of 35M parameters.
    "WAN22_Animate": _ANIMATE.but({"face_video_pixels": noise(1, 3, 1, 512, 512)}, num_layers=5),
    "WAN_Animate2": _ANIMATE,
    "WAN21_SCAIL": _SCAIL,
    "WAN21_SCAIL2": _SCAIL.but(
        {"driving_mask_28ch": noise(1, T, 28, *_HALF), "ref_mask_28ch": noise(1, Axis(-3, plus=1), 28, H, W)}
    ),
    "WAN22_WanDancer": _WAN.but(
        _START_AND_VISION | {"clip_vision_output_ref": _VISION, "audio_embed": noise(1, Axis(-3, 4, -3), 35)},
        in_dim=36, audio_inject_layers=[0, 1], music_dim=64, music_heads=2, music_latent_dim=64,
    ),
    "LTXV": Denoiser(_LTX, ((1, 128, 2, 4, 4), (1, 128, 3, 4, 6)), conditioning=UNPADDED),
    "LTXAV": Denoiser(
        _LTX | _LTX2 | {"audio_num_attention_heads": 2, "audio_attention_head_dim": 16, "audio_cross_attention_dim": 32,
                        "connector_num_attention_heads": 2, "connector_attention_head_dim": 16},
        ([(1, 128, 2, 4, 4), (1, 8, 9, 16)], [(1, 128, 3, 4, 6), (1, 8, 18, 16)]), conditioning=_LTX2_PROMPT,
        full=Denoiser(
            _LTX2 | {"num_layers": 5, "cross_attention_dim": 4096},
            ([(1, 128, 16, 22, 40), (1, 8, 126, 16)], [(1, 128, 7, 22, 40), (1, 8, 51, 16)]),
            (1, 256, 3840), _LTX2_PROMPT,
        ),
    ),
    "MiniMaxH3": Denoiser(
        {"hidden_size": 64, "num_layers": 2, "num_attention_heads": 3, "attention_head_dim": 32, "text_dim": 32,
         "ffn_hidden_size": 128, "time_embed_hidden_size": 64, "time_embed_dim": 32, "rope_inv_freq_len": 4},
        ([(1, 24, 2, 8, 8), (1, 32, 2, 8)], [(1, 24, 7, 4, 6), (1, 32, 2, 37)]),
        full=Denoiser(
            {"num_layers": 5}, ([(1, 24, 37, 28, 50), (1, 32, 2, 207)], [(1, 24, 17, 28, 50), (1, 32, 2, 93)]),
            (1, 512, 5120),
        ),
    ),
    "HunyuanVideo": _HUNYUAN_VIDEO,
    "HunyuanVideoI2V": replace(_HUNYUAN_VIDEO.but(_START, in_channels=33), keeps_first_frame=True),
    "HunyuanVideoSkyreelsI2V": _HUNYUAN_VIDEO.but(_START, in_channels=32),
    "HunyuanVideo15": _HUNYUAN_VIDEO_15,
    "HunyuanVideo15_SR_Distilled": _HUNYUAN_VIDEO_15.but(
        {"concat_latent_image": noise(1, 66, T, H, W)}, in_channels=98, meanflow=True
    ),
    # Mochi's blocks require the real hidden size in their feed-forward layer.
    "GenmoMochi": Denoiser(
        {"depth": 3, "num_heads": 2, "hidden_size_x": 64, "hidden_size_y": 32, "mlp_ratio_x": 192.0, "in_channels": 12,
         "learn_sigma": False, "qk_norm": True, "qkv_bias": False, "out_bias": True, "posenc_preserve_area": True,
         "timestep_scale": 1000.0, "use_t5": True, "t5_feat_dim": 32, "t5_token_length": TOKENS},
        videos(12), conditioning=UNPADDED,
    ),
    "CosmosT2V": _COSMOS,
    "CosmosI2V": replace(_COSMOS, keeps_first_frame=True),
    "CosmosI2VPredict2": replace(COSMOS_PREDICT2.but(in_channels=17), latents=videos(16), keeps_first_frame=True),
    "Kandinsky5": Denoiser(KANDINSKY, videos(16), conditioning=POOLED),
    "CogVideoX_T2V": _COGVIDEO,
    "CogVideoX_I2V": replace(_COGVIDEO.but(_START, patch_size_t=2, ofs_embed_dim=32), latents=videos(16, (2, 4))),
    "CogVideoX_Inpaint": _COGVIDEO.but(_START),
    "SeedVR2": Denoiser(
        {"vid_dim": 64, "heads": 2, "head_dim": 32, "rope_dim": 32, "txt_in_dim": 32, "num_layers": 4, "mm_layers": 2,
         "norm_eps": 1e-5, "mlp_type": "swiglu", "vid_out_norm": True},
        videos(16), conditioning={"condition": noise(1, 17, T, H, W)},
    ),
}  # fmt: skip
