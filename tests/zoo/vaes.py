"""The VAE architectures in `comfy.sd`. ComfyUI itself sets their compression ratios and memory estimates."""

from typing import Any

from .entries import Overrides, Shape, Vae


def _keys(*keys: str) -> dict[str, Shape]:
    return dict.fromkeys(keys, (1,))


def _images(channels: int) -> tuple[Shape, Shape]:
    return (1, channels, 4, 4), (1, channels, 4, 6)


def _videos(channels: int, side: int = 4) -> tuple[Shape, Shape]:
    return (1, channels, 2, side, side), (1, channels, 3, side, side * 3 // 2)


def _audio(*channels: int) -> tuple[Shape, Shape]:
    return (1, *channels, 4), (1, *channels, 6)


def _encoder_and_decoder(module: str, **arguments: Any) -> Overrides:
    return {f"{module}.Encoder": arguments, f"{module}.Decoder": arguments}


def _kl(channels: int, *, quantises: bool = True, levels: int = 4) -> dict[str, Shape]:
    detection_keys: dict[str, Shape] = {"decoder.conv_in.weight": (128, channels, 3, 3)}
    if quantises:
        detection_keys["post_quant_conv.weight"] = (channels, channels, 1, 1)
    return detection_keys | (_keys("decoder.up.3.upsample.conv.weight") if levels == 4 else {})


def _ltx(encoder_layers: tuple[int, ...], decoder_layers: int) -> dict[str, Any]:
    """Returns a config with the block layout of LTX-2's video VAE."""
    downs = ("compress_space_res", "compress_time_res", "compress_all_res", "compress_all_res")
    encoder: list[Any] = [["res_x", {"num_layers": encoder_layers[0]}]]
    for down, layers in zip(downs, encoder_layers[1:], strict=True):
        encoder += [[down, {"multiplier": 2}], ["res_x", {"num_layers": layers}]]
    level, up = ["res_x", {"num_layers": decoder_layers}], ["compress_all", {"residual": True, "multiplier": 2}]
    return {"vae": {
        "dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm", "latent_log_var": "uniform",
        "encoder_blocks": encoder, "decoder_blocks": [level, up] * 3 + [level],
    }}  # fmt: skip


_KL = _encoder_and_decoder("ldm.modules.diffusionmodules.model", ch=32, num_res_blocks=1)
_REFINER = _encoder_and_decoder(
    "ldm.hunyuan_video.vae_refiner", block_out_channels=[32, 32, 64, 64, 64], num_res_blocks=1
)
_WAN = "decoder.middle.0.residual.0.gamma"
_WAN_22 = _keys(_WAN, "decoder.upsamples.0.upsamples.0.residual.2.weight")
_SEEDVR2 = _keys("decoder.up_blocks.2.upsamplers.0.upscale_conv.weight")
_LTX = _keys("decoder.up_blocks.0.res_blocks.0.conv1.conv.weight")

VAES: dict[str, Vae] = {
    "sd_vae": Vae(_kl(4), _images(4), _KL),
    "sd_x4_vae": Vae(_kl(4, levels=3), _images(4), _KL),
    "flux_vae": Vae(_kl(16, quantises=False), _images(16), _KL),
    "flux2_vae": Vae(_kl(32) | _keys("bn.running_mean"), _images(128), _KL),
    "svd_vae": Vae(_keys("decoder.mid.block_1.mix_factor"), ((2, 4, 4, 4), (3, 4, 4, 6)), _KL),
    "taesd": Vae({"taesd_decoder.1.weight": (64, 4, 3, 3)}, _images(4), gain=1.2),
    "taehv": Vae(_keys("decoder.22.bias") | {"decoder.1.weight": (256, 16, 3, 3)}, _videos(16)),
    "stage_a": Vae(
        _keys("vquantizer.codebook.weight"), _images(4),
        {"ldm.cascade.stage_a.StageA": {"bottleneck_blocks": 2, "c_hidden": 64, "codebook_size": 64}},
    ),
    "pixel_space": Vae(_keys("pixel_space_vae"), _images(3)),
    "mage_vae": Vae(
        {"student.dconv_encoder.proj_out.weight": (256, 64, 1, 1)}, _images(128),
        {"ldm.mage_flow.vae.DConvEncoder": {"hidden_size": 64, "num_blocks": 2, "head_size": 64},
         "ldm.mage_flow.vae.DConvDenoiser": {"hidden_size": 64, "num_blocks": 4, "num_cond_blocks": 2}},
    ),
    "wan21_vae": Vae(
        _keys(_WAN) | {"decoder.head.0.gamma": (16,), "encoder.conv1.weight": (16, 3), "decoder.head.2.weight": (3,)},
        _videos(16),
    ),
    "wan22_vae": Vae(
        _WAN_22, _videos(48), {"ldm.wan.vae2_2.WanVAE": {"dim": 16, "dec_dim": 16}},
        full=Vae(_WAN_22, ((1, 48, 5, 44, 80), (1, 48, 3, 30, 52))),
    ),
    "ltx_vae": Vae(
        _LTX, _videos(128, 2), _encoder_and_decoder("ldm.lightricks.vae.causal_video_autoencoder", base_channels=16),
        config=_ltx((1,) * 5, 2),
        full=Vae(_LTX, ((1, 128, 4, 22, 40), (1, 128, 3, 16, 24)), config=_ltx((4, 6, 6, 2, 2), 5)),
    ),
    "ltx_diffusion_vae": Vae(
        _keys("decoder.conv_in_x_t.weight") | {"decoder.conv_in.weight": (256, 128)}, _videos(128, 2),
        {"ldm.lightricks.vae.na_diffusion_decoder.CausalDiffusionVAE": {"config": {
            "encoder": {"base_channels": 16, "blocks": _ltx((1,) * 5, 1)["vae"]["encoder_blocks"]},
            "decoder": {"head_dim": 16, "stage_channels": [128, 64, 32, 32, 16], "stage_depths": [1, 1, 1, 1, 2],
                        "stage_kernels": [[3, 3, 3]] * 5, "stage5_kernel": [3, 3, 3], "t_emb_dim": 32},
        }}},
    ),
    "hunyuan_video_vae": Vae(
        {"decoder.conv_in.conv.weight": (128, 16), "post_quant_conv.weight": (16, 16)}, _videos(16), _KL
    ),
    "hunyuan_video15_vae": Vae({"decoder.conv_in.conv.weight": (64, 32)}, _videos(32, 2), _REFINER),
    "hunyuan_image_vae": Vae(
        {"decoder.conv_in.weight": (64, 64, 3, 3)}, _images(64),
        _encoder_and_decoder("ldm.hunyuan_video.vae", block_out_channels=[32, 32, 64, 64, 128, 128], num_res_blocks=1),
    ),
    "hunyuan_refiner_vae": Vae(
        {"decoder.conv_in.weight": (64, 32, 3, 3, 3)}, ((1, 32, 1, 4, 4), (1, 32, 1, 4, 6)), _REFINER
    ),
    "cosmos_vae": Vae(
        _keys("decoder.unpatcher3d.wavelets"), _videos(16),
        {"ldm.cosmos.vae.CausalContinuousVideoTokenizer": {"channels": 16, "num_res_blocks": 1}},
    ),
    "mochi_vae": Vae(
        _keys("decoder.blocks.2.blocks.3.stack.5.weight"), _videos(12),
        _encoder_and_decoder("ldm.genmo.vae.model", base_channels=32,
                             channel_multipliers=[1, 2, 3, 4], num_res_blocks=[1] * 5),
    ),
    "cogvideo_vae": Vae(
        _keys("decoder.mid_block.resnets.0.norm1.norm_layer.weight")
        | {"decoder.conv_in.conv.weight": (64, 16), "encoder.conv_out.conv.weight": (32,)},
        ((1, 16, 1, 4, 4), (1, 16, 3, 4, 6)),
        {"ldm.cogvideo.vae.AutoencoderKLCogVideoX": {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1}},
    ),
    "seedvr2_vae": Vae(
        _SEEDVR2, _videos(16),
        {f"ldm.seedvr.vae.{half}3D": {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1}
         for half in ("Encoder", "Decoder")},
        full=Vae(_SEEDVR2, ((1, 16, 1, 128, 128), (1, 16, 3, 60, 104))),
    ),
    "minimax_h3_vae": Vae(
        _keys("decoder.transformer_blocks.0.scale1", "encoder.down.5.block.0.conv1.weight"),
        ((1, 24, 2, 2, 2), (1, 24, 7, 2, 3)),
        {"ldm.minimax.vae.MiniMaxH3VideoVAE": {"ch": 32, "ch_mult": (1, 1, 1, 2, 2, 2), "num_res_blocks": 1},
         "ldm.minimax.vae.ViT3DDecoder": {"num_layers": 2, "heads": 2, "dim_head": 32}},
    ),
    "minimax_h3_audio_vae": Vae(
        _keys("pre_block.attn.zero_k_bias"), _audio(32, 2),
        {"ldm.minimax.audio_vae.MiniMaxH3AudioVAE": {"encoder_dim": 8, "latent_dim": 256, "decoder_dim": 256}},
        gain=0.6,
    ),
    "stable_audio_vae": Vae(
        _keys("decoder.layers.1.layers.0.beta"), _audio(64),
        {"ldm.audio.autoencoder.AudioOobleckVAE": {"channels": 8}},
    ),
    "stable_audio3_vae": Vae(
        _keys("decoder.layers.3.transformers.0.pre_norm.alpha"), _audio(256),
        {"ldm.audio.vae_sa3.SA3AudioVAE": {"channels": 32, "transformer_depths": 2}},
    ),
    "ace_vae": Vae(
        _keys("vocoder.backbone.channel_layers.0.0.bias"), _audio(8, 16),
        {"ldm.ace.vae.autoencoder_dc.AutoencoderDC": {
            "encoder_block_out_channels": (32, 32, 64, 64), "decoder_block_out_channels": (32, 32, 64, 64),
            "encoder_layers_per_block": (1, 1, 1, 1), "decoder_layers_per_block": (1, 1, 1, 1)},
         "ldm.ace.vae.music_vocoder.ADaMoSHiFiGANV1": {
            "depths": [1, 1, 1, 1], "dims": [32, 32, 32, 32], "num_mels": 32, "upsample_initial_channel": 256}},
        gain=1.5,
    ),
    "ltx_audio_vae": Vae(
        _keys("vocoder.resblocks.0.convs1.0.weight"), ((1, 8, 9, 16), (1, 8, 18, 16)),
        {"ldm.lightricks.vocoders.vocoder.Vocoder": {"config": {"upsample_initial_channel": 256}}},
        config={"vocoder": {}, "audio_vae": {"model": {"params": {"ddconfig": {
            "ch": 16, "ch_mult": [1, 2, 4], "num_res_blocks": 1, "z_channels": 8, "in_channels": 2, "out_ch": 2,
            "resolution": 256, "attn_resolutions": [], "norm_type": "pixel", "causality_axis": "height",
            "mid_block_add_attention": False,
        }}}}},
    ),
}  # fmt: skip

VAES_NOT_BUILT: dict[str, str] = {
    "Stable Cascade's stage C coder": "its encoder is torchvision's EfficientNet, which has one size",
    "MiniMax Music 3": "its widths are fixed in the code",
    "MMAudio": "its widths are fixed in the code",
    "Hunyuan3D, Trellis 2 and TripoSplat": "they decode to shapes, through nodes of their own",
}
