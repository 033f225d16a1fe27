"""Diffusers' SDXL ControlNet img2img pipeline as nodes, on seeded weights, at 1024x1024 with guidance.

There are no text encoders. The VAE is not upcast to fp32, as with the usual fp16 VAE for SDXL.
"""

from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from extra_nodes import as_node, step_ends

from onediff_comfy import deploy_pipeline as deploy
from onediff_comfy.host.status.timing import Instant

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
FULL = SimpleNamespace(width=320, depths=(1, 2, 10), context=2048, pooled=1280, vae=(128, 256, 512, 512), side=1024)
TINY = SimpleNamespace(width=64, depths=(1, 1, 1), context=64, pooled=32, vae=(32, 32, 32, 32), side=64)


def seeded(kind: Any, **config: Any) -> Any:
    with torch.device("meta"):
        model = kind(**config)
    torch.nn.Module.to(model, DTYPE).to_empty(device=DEVICE).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        else:
            weight.normal_(float(name.endswith("weight")), 0.02)
    return model


@as_node
def diffusers_pipeline(size: Any) -> Any:
    size, _ = FULL if size == "full" else TINY, torch.manual_seed(0)
    widths = tuple(size.width * factor for factor in (1, 2, 4))
    encoder = {
        "block_out_channels": widths,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "transformer_layers_per_block": size.depths,
        "attention_head_dim": tuple(width // 64 for width in widths),  # diffusers takes this as the number of heads.
        "cross_attention_dim": size.context,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": size.pooled + 6 * 256,
    }
    decoder = ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D")
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    vae = {"block_out_channels": size.vae, "layers_per_block": 2, "scaling_factor": 0.13025, "force_upcast": False}
    pipeline = diffusers.StableDiffusionXLControlNetImg2ImgPipeline(
        unet=seeded(diffusers.UNet2DConditionModel, up_block_types=decoder, **encoder),
        controlnet=seeded(diffusers.ControlNetModel, **encoder),
        vae=seeded(diffusers.AutoencoderKL, **vae, **levels),
        scheduler=diffusers.EulerDiscreteScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012),
        add_watermarker=False,
        **dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")),
    )
    pipeline.set_progress_bar_config(disable=True)
    shapes = {"prompt_embeds": (1, 77, size.context), "pooled_prompt_embeds": (1, size.pooled)}
    inputs = {sign + name: torch.randn(shape) for name, shape in shapes.items() for sign in ("", "negative_")}
    inputs |= {name: torch.rand(1, 3, size.side, size.side) for name in ("image", "control_image")}
    return pipeline, {name: tensor.to(DEVICE, DTYPE) for name, tensor in inputs.items()}


@as_node
def deploy_pipeline(pipeline: Any) -> Any:
    return deploy(pipeline[0]), pipeline[1]


@as_node
def diffusers_call(pipeline: Any, steps: int) -> Any:
    def mark(*_: Any) -> dict[str, Any]:
        step_ends.append(Instant(torch.device(DEVICE)))
        return {}

    options = {"num_inference_steps": steps, "strength": 1.0, "guidance_scale": 5.0, "output_type": "pt"}
    generator = torch.Generator().manual_seed(0)
    return pipeline[0](**pipeline[1], **options, generator=generator, callback_on_step_end=mark).images.float().cpu()
