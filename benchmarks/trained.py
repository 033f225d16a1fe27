"""Measures the PSNR against fp32 of half-precision pictures from trained weights, for stock and for us.

The UNet is google/ddpm-cifar10-32, through onediff's `compile`. The VAE is stabilityai/sdxl-vae, in ComfyUI.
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


def round_trips(file: str, photo: Path) -> dict[str, Any]:
    import comfy.sd
    import numpy
    import torch
    from PIL import Image
    from safetensors.torch import load_file

    from onediff_comfy.host.models import vae as hook
    from onediff_comfy.host.settings import Settings
    from onediff_comfy.host.status import tracking

    pixels, rows = torch.from_numpy(numpy.array(Image.open(photo).convert("RGB")))[None] / 255, {}
    for row, dtype in (("fp32", torch.float32), ("stock", torch.bfloat16), ("ours", torch.bfloat16)):
        vae = comfy.sd.VAE(sd=load_file(file), dtype=dtype)
        vae = hook.accelerate(vae, Settings("cuda")) if row == "ours" else vae
        torch.manual_seed(0)  # The encoder draws noise.
        with torch.inference_mode():
            rows[row] = vae.decode(vae.encode(pixels)).float().cpu()
    reports = tracking.take_reports()
    assert reports and all(report.replays and not report.reasons for report in reports), [r.line() for r in reports]
    return rows


def save_strip(rows: dict[str, Any], file: Path) -> None:
    import torch
    from torchvision.utils import save_image

    tiles = torch.cat([pictures[:_STRIP] for pictures in rows.values()])
    save_image(tiles.repeat_interleave(_ZOOM, 2).repeat_interleave(_ZOOM, 3), file, nrow=_STRIP, pad_value=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, required=True, help="the picture that goes through the VAE")
    parser.add_argument("--unet", default="google/ddpm-cifar10-32", help="its name on Hugging Face, or a folder")
    parser.add_argument("--vae", help="its safetensors file, if it is not to be downloaded")
    parser.add_argument("--strip", type=Path, default=Path("trained.png"), help="fp32 above, then stock, then ours")
    options = parser.parse_args()
    from onediff_comfy.runner.headless import Headless

    Headless()
    import torch
    from huggingface_hub import hf_hub_download

    torch.backends.cudnn.allow_tf32 = False
    vae = options.vae or hf_hub_download("stabilityai/sdxl-vae", "diffusion_pytorch_model.safetensors")
    results = {"UNet, fp16": sampled(options.unet, 64, 30), "VAE, bf16": round_trips(vae, options.photo)}
    save_strip(results["UNet, fp16"], options.strip)
    print("| dB against fp32: median (worst) | Stock | Ours |\n|---|---|---|")
    for title, rows in results.items():
        scores = [psnr(rows[row], rows["fp32"]) for row in ("stock", "ours")]
        print(f"| {title} | " + " | ".join(f"{each.median():.1f} ({each.min():.1f})" for each in scores) + " |")


if __name__ == "__main__":
    main()
