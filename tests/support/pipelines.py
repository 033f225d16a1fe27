"""Small seeded diffusers pipelines, in half precision on a GPU and in single precision without one."""

import diffusers
import torch

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
TOLERANCE = 1e-2 if torch.float16 == DTYPE else 1e-4

_WIDTH, _POOLED, _SIZE = 64, 32, 8
_ENCODER = {
    "block_out_channels": (32, 64),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "layers_per_block": 1,
    "attention_head_dim": (2, 4),
    "cross_attention_dim": _WIDTH,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": _SIZE,
    "projection_class_embeddings_input_dim": _POOLED + 6 * _SIZE,
}


def seeded(module, seed, device=DEVICE):
    """No layer is left at zero, or a dropped ControlNet would go unseen."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in module.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = noise * weight[0].numel() ** -0.5 if weight.ndim > 1 else name.endswith("weight") + noise / 10
    return torch.nn.Module.to(module, device, DTYPE).eval()


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, DTYPE)


def unet():
    return seeded(diffusers.UNet2DConditionModel(up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), **_ENCODER), 1)


def controlnet(seed=2, device=DEVICE):
    return seeded(diffusers.ControlNetModel(conditioning_embedding_out_channels=(16, 16), **_ENCODER), seed, device)


def union_controlnet():
    widths = {"conditioning_embedding_out_channels": (16, 16), "num_trans_channel": 32, "num_proj_channel": 32}
    return seeded(diffusers.ControlNetUnionModel(**widths, **_ENCODER), 2)


def pipeline(kind=diffusers.StableDiffusionXLControlNetImg2ImgPipeline, **components):
    """SDXL's architecture at two levels, without text encoders. The VAE halves the picture."""
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = seeded(diffusers.AutoencoderKL(block_out_channels=(32, 32), sample_size=16, **levels), 3)
    if "ControlNet" in kind.__name__ and "controlnet" not in components:
        components["controlnet"] = controlnet()
    no_text = dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    scheduler = diffusers.EulerDiscreteScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012)
    made = kind(vae=vae, unet=unet(), scheduler=scheduler, add_watermarker=False, **no_text, **components)
    made.set_progress_bar_config(disable=True)
    return made


def prompt(seed=0):
    return {
        "prompt_embeds": noise(seed + 10, 1, 7, _WIDTH),
        "negative_prompt_embeds": noise(11, 1, 7, _WIDTH),
        "pooled_prompt_embeds": noise(seed + 12, 1, _POOLED),
        "negative_pooled_prompt_embeds": noise(13, 1, _POOLED),
        "generator": torch.Generator().manual_seed(0),
        "guidance_scale": 2.0,
        "num_inference_steps": 3,
        "output_type": "pt",
    }


def img2img(pipe, height=16, width=16, **changes):
    image, hint = (noise(seed, 1, 3, height, width).sigmoid() for seed in (20, 21))
    if hasattr(pipe.controlnet, "nets"):
        hint = [hint] * len(pipe.controlnet.nets)
    return pipe(**prompt() | {"image": image, "control_image": hint, "strength": 0.7} | changes).images


def unet_inputs(seed=0):
    added = {"text_embeds": noise(seed + 30, 2, _POOLED), "time_ids": noise(seed + 31, 2, 6)}
    timestep = torch.tensor(500.0, device=DEVICE)
    return (noise(32, 2, 4, 8, 8), timestep, noise(33, 2, 7, _WIDTH)), {"added_cond_kwargs": added}


def distance(found, wanted):
    assert found.shape == wanted.shape and found.dtype == wanted.dtype
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())
