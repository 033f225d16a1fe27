"""The transformers for audio and for 3D shapes."""

from .entries import TOKENS, Denoiser, Seeded, Shape, noise


def _seconds(name: str, *, learned: bool) -> dict[str, Shape]:
    """Returns the weight shapes of Stable Audio's embedder for a number of seconds."""
    prefix = f"conditioner.conditioners.seconds_{name}.embedder.embedding."
    shapes: dict[str, Shape] = {"1.weight": (768, 257 if learned else 256), "1.bias": (768,)}
    if learned:
        shapes["0.weights"] = (128,)
    return {prefix + key: shape for key, shape in shapes.items()}


_HUNYUAN_3D = Denoiser(
    {"context_in_dim": 32, "hidden_size": 64, "num_heads": 2, "depth": 2, "depth_single_blocks": 2},
    ((1, 64, 32), (1, 64, 48)),
)

AUDIO_AND_3D: dict[str, Denoiser] = {
    "StableAudio": Denoiser(
        {"embed_dim": 128, "depth": 2, "num_heads": 2, "project_cond_tokens": True},
        ((1, 64, 32), (1, 64, 48)), (1, TOKENS, 768),
        outer_weights=_seconds("start", learned=True) | _seconds("total", learned=True),
    ),
    "StableAudio3": Denoiser(
        {"embed_dim": 128, "depth": 2, "num_heads": 2, "project_cond_tokens": True, "io_channels": 256,
         "global_cond_dim": 768, "global_cond_type": "adaLN", "timestep_features_type": "expo", "norm_type": "rms_norm",
         "attn_kwargs": {"qk_norm": "rms", "differential": True}, "num_memory_tokens": 8, "local_add_cond_dim": 257},
        ((1, 256, 32), (1, 256, 48)), (1, TOKENS, 768), outer_weights=_seconds("total", learned=False),
    ),
    "ACEStep": Denoiser(
        {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 32, "mlp_ratio": 2.5, "max_position": 256,
         "text_embedding_dim": 32, "lyric_hidden_size": 32, "ssl_latent_dims": [32, 32]},
        ((1, 8, 16, 32), (1, 8, 16, 48)), conditioning={"conditioning_lyrics": Seeded((1, 8), "tokens")},
        overrides={"ldm.ace.lyric_encoder.ConformerEncoder":
                   {"output_size": 32, "attention_heads": 2, "linear_units": 64, "num_blocks": 2}},
    ),
    "ACEStep15": Denoiser(
        {"hidden_size": 64, "text_hidden_dim": 32, "num_dit_layers": 2, "num_lyric_layers": 2, "num_timbre_layers": 2,
         "num_heads": 2, "num_kv_heads": 1, "head_dim": 32, "intermediate_size": 128, "sliding_window": 8,
         "fsq_dim": 64, "encoder_hidden_size": 64, "encoder_intermediate_size": 128, "encoder_num_heads": 2},
        ((1, 64, 30), (1, 64, 50)), conditioning={"conditioning_lyrics": noise(1, 8, 32)},
    ),
    "Hunyuan3Dv2": _HUNYUAN_3D,
    "Hunyuan3Dv2mini": _HUNYUAN_3D.but(guidance_embed=True),
    "Hunyuan3Dv2_1": Denoiser(
        {"hidden_size": 64, "context_dim": 32, "depth": 5, "num_heads": 2, "num_moe_layers": 2, "num_experts": 4,
         "guidance_cond_proj_dim": None},
        _HUNYUAN_3D.latents,
    ),
    # These two have a fixed number of tokens, so the second latent is a larger batch.
    "TripoSplat": Denoiser(
        {"q_token_length": 32, "model_channels": 64, "cond_channels": 32, "num_blocks": 2, "num_head_channels": 32},
        ([(1, 32, 16), (1, 1, 5)], [(2, 32, 16), (2, 1, 5)]),
        conditioning={"reference_latents": [noise(1, 128, 2, 4)]},
    ),
    "Trellis2": Denoiser(
        {"resolution": 64, "model_channels": 64, "cond_channels": 32, "num_blocks": 2, "num_heads": 2,
         "mlp_ratio": 4.0},
        ((1, 32, 16, 16, 16), (2, 32, 16, 16, 16)), conditioning={"embeds": noise(1, TOKENS, 32)},
    ),
}  # fmt: skip
