"""Measures the PSNR against true fp32 of pictures from trained weights, for stock and for us.

The UNet is google/ddpm-cifar10-32, through onediff's `compile`. The VAE is stabilityai/sdxl-vae, in ComfyUI. An
upscaler runs in ComfyUI's node.
"""

import argparse
import runpy
from pathlib import Path
from typing import Any

runpy.run_path(str(Path(__file__).parents[1] / "__main__.py"))["import_clone"]()

_STRIP, _ZOOM = 12, 2


def psnr(pictures: Any, reference: Any) -> Any:
    """Returns the PSNR of each picture in dB. Pixel values must lie between 0 and 1."""
    return -10 * (pictures.double() - reference.double()).square().flatten(1).mean(1).log10()


def sampled(folder: str, count: int, steps: int) -> dict[str, Any]:
    import torch
    from diffusers import DDIMScheduler, UNet2DModel
    from onediff.infer_compiler import compile

    device, rows = "cuda", {}
    for row, dtype in (("fp32", torch.float32), ("stock", torch.float16), ("ours", torch.float16)):
        unet, scheduler = UNet2DModel.from_pretrained(folder).to(device, dtype), DDIMScheduler.from_pretrained(folder)
        unet = compile(unet, backend="onediff_comfy_cuda") if row == "ours" else unet
        scheduler.set_timesteps(steps)
        x = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)
        with torch.inference_mode():
            for step in scheduler.timesteps:
                x = scheduler.step(unet(x.to(dtype), step.to(device)).sample.float(), step, x).prev_sample
        rows[row] = (x / 2 + 0.5).clamp(0, 1).cpu()
    assert unet.report.replays == steps, unet.report.line()
    return rows


def round_trips(file: str, pixels: Any) -> dict[str, Any]:
    import comfy.sd
    import torch
    from safetensors.torch import load_file

    from onediff_comfy.host.models import vae as hook
    from onediff_comfy.host.settings import Settings

    rows = {}
    for row, dtype in (("fp32", torch.float32), ("stock", torch.bfloat16), ("ours", torch.bfloat16)):
        vae = comfy.sd.VAE(sd=load_file(file), dtype=dtype)
        vae = hook.accelerate(vae, Settings("cuda")) if row == "ours" else vae
        torch.manual_seed(0)  # The encoder draws noise.
        with torch.inference_mode():
            rows[row] = vae.decode(vae.encode(pixels)).float().cpu()
    _require_replays()
    return rows


def upscaled(file: Path, pixels: Any) -> dict[str, Any]:
    import comfy.utils
    import folder_paths
    import torch
    from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel, UpscaleModelLoader

    from onediff_comfy.host.models import upscaler as hook
    from onediff_comfy.host.settings import Settings

    comfy.utils.set_progress_bar_global_hook(None)  # It needs a running prompt.
    folder_paths.add_model_folder_path("upscale_models", str(file.parent))
    stock, rows = UpscaleModelLoader.execute(file.name)[0], {}
    for row, model in (("fp32", stock), ("stock", stock), ("ours", hook.accelerate(stock, Settings("cuda")))):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=row != "fp32"), torch.inference_mode():
            rows[row] = ImageUpscaleWithModel.execute(model, pixels)[0]
    _require_replays()
    return rows


def _require_replays() -> None:
    from onediff_comfy.host.status import tracking

    reports = tracking.take_reports()
    assert reports and all(report.replays and not report.reasons for report in reports), [r.line() for r in reports]


def save_strip(rows: dict[str, Any], file: Path) -> None:
    import torch
    from torchvision.utils import save_image

    tiles = torch.cat([pictures[:_STRIP] for pictures in rows.values()])
    save_image(tiles.repeat_interleave(_ZOOM, 2).repeat_interleave(_ZOOM, 3), file, nrow=_STRIP, pad_value=1)


def _scores(pictures: Any, reference: Any) -> str:
    decibels, levels = psnr(pictures, reference), ((255 * pictures).round() - (255 * reference).round()).abs().max()
    return f"{decibels.median():.1f} ({decibels.min():.1f}); {levels:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, required=True, help="the picture that goes through the VAE and upscaler")
    parser.add_argument("--unet", default="google/ddpm-cifar10-32", help="its name on Hugging Face, or a folder")
    parser.add_argument("--vae", help="its safetensors file, if it is not to be downloaded")
    parser.add_argument("--upscaler", type=Path, help="the file of an upscale model")
    parser.add_argument("--strip", type=Path, default=Path("trained.png"), help="fp32 above, then stock, then ours")
    options = parser.parse_args()
    from onediff_comfy.runner.headless import Headless

    Headless()
    import torch
    from huggingface_hub import hf_hub_download
    from torchvision.io import ImageReadMode, decode_image

    torch.backends.cudnn.allow_tf32 = False
    vae = options.vae or hf_hub_download("stabilityai/sdxl-vae", "diffusion_pytorch_model.safetensors")
    pixels = (decode_image(options.photo, ImageReadMode.RGB).movedim(0, 2)[None] / 255).contiguous()
    results = {"UNet, fp16": sampled(options.unet, 64, 30), "VAE, bf16": round_trips(vae, pixels)}
    if options.upscaler:
        results["Upscaler"] = upscaled(options.upscaler, pixels)
        planar = pixels.movedim(3, 1).contiguous().movedim(1, 3)
        results["Upscaler, channels first"] = upscaled(options.upscaler, planar)
    save_strip(results["UNet, fp16"], options.strip)
    print("| dB against fp32: median (worst); largest difference in 8-bit levels | Stock | Ours |\n|---|---|---|")
    for title, rows in results.items():
        print(f"| {title} | {_scores(rows['stock'], rows['fp32'])} | {_scores(rows['ours'], rows['fp32'])} |")


if __name__ == "__main__":
    main()
