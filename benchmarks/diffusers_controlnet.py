"""Times diffusers' SDXL ControlNet img2img pipeline, eager and deployed, on seeded weights.

    python benchmarks/diffusers_controlnet.py [--tiny] [--engine NAME] [--steps N] [--json FILE]

The models are full size, in fp16 on the GPU, at 1024x1024 with guidance. `--tiny` only shows that the script works, and
also runs on a CPU. There are no text encoders. The VAE is not upcast to fp32, as with the usual fp16 VAE for SDXL.
"""

import argparse
import json
import runpy
import statistics
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import diffusers
import torch

runpy.run_path(str(Path(__file__).resolve().parents[1] / "__main__.py"))["import_clone"]()

from onediff_comfy.deploy.diffusers import deploy_pipeline, take_reports  # noqa: E402

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.float16) if GPU else ("cpu", torch.float32)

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


def build(size: SimpleNamespace) -> Any:
    torch.manual_seed(0)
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
    return pipeline


def inputs(size: SimpleNamespace) -> dict[str, Any]:
    shapes = {"prompt_embeds": (1, 77, size.context), "pooled_prompt_embeds": (1, size.pooled)}
    made = {sign + name: torch.randn(shape) for name, shape in shapes.items() for sign in ("", "negative_")}
    made |= {name: torch.rand(1, 3, size.side, size.side) for name in ("image", "control_image")}
    return {name: tensor.to(DEVICE, DTYPE) for name, tensor in made.items()}


def generate(pipeline: Any, given: dict[str, Any], steps: int) -> SimpleNamespace:
    """Steps are timed by events on the GPU, so that the timing does not make the host wait."""
    marks, latents = [], []

    def mark(_: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        marks.append(torch.cuda.Event(enable_timing=True) if GPU else time.perf_counter())
        if GPU:
            marks[-1].record()
        latents.append(tensors["latents"])
        return {}

    options = {"num_inference_steps": steps, "strength": 1.0, "guidance_scale": 5.0, "output_type": "pt"}
    start = time.perf_counter()
    image = pipeline(**given, **options, generator=torch.Generator().manual_seed(0), callback_on_step_end=mark).images
    image = image.cpu()
    seconds = time.perf_counter() - start
    step_ms = [a.elapsed_time(b) if GPU else 1000 * (b - a) for a, b in pairwise(marks)]
    return SimpleNamespace(seconds=seconds, step_ms=statistics.median(step_ms), image=image, latent=latents[-1])


def error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((found.float() - wanted.float()).norm() / wanted.float().norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if not (GPU or args.tiny):
        parser.error("the full size needs an NVIDIA GPU; try --tiny")
    if args.steps < 2:
        parser.error("--steps must be at least 2")

    size = TINY if args.tiny else FULL
    eager = build(size)
    ours, given = deploy_pipeline(eager, args.engine), inputs(size)
    generate(eager, given, 2)
    stock = generate(eager, given, args.steps)
    first = generate(ours, given, 2)
    fast = generate(ours, given, args.steps)
    result = {
        "device": torch.cuda.get_device_name() if GPU else "cpu",
        "versions": {"torch": torch.__version__, "diffusers": diffusers.__version__},
        "side": size.side,
        "steps": args.steps,
        "eager": {"step_ms": stock.step_ms, "call_s": stock.seconds},
        "ours": {"step_ms": fast.step_ms, "call_s": fast.seconds, "first_two_step_call_s": first.seconds},
        "ratio": {"step": stock.step_ms / fast.step_ms, "call": stock.seconds / fast.seconds},
        "relative_error": {"latent": error(fast.latent, stock.latent), "image": error(fast.image, stock.image)},
        "reports": [report.line() for report in take_reports(ours).values()],
    }
    print(text := json.dumps(result, indent=2))
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
