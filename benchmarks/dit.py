"""The diffusion transformers' steps and the Wan VAE's decode: stock, ours and TorchCompileModel, in one ComfyUI."""

import argparse
import os
import shlex
import statistics
import tempfile
import uuid
from typing import Any

import worker

TOKENS_AND_CFG = {
    "flux": (512, 1.0),
    "z_image": (64, 1.0),
    "qwen_image": (64, 1.0),
    "cosmos": (512, 4.0),
    "sd3": (154, 4.0),
}
VIDEOS = {"a picture": (1, 128, 128), "17 frames": (5, 60, 104)}
STEPS = 6

_AFTER_THE_LOADER = {
    "ours": ("ModelSpeedup", {"engine": "cuda"}),
    "compiled": ("TorchCompileModel", {"backend": "inductor"}),
    "fp32": ("ModelComputeDtype", {"dtype": "fp32"}),
}


def _node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def sampling(family: str, file: str, row: str, size: str, steps: int) -> dict[str, Any]:
    (tokens, cfg), side = TOKENS_AND_CFG[family], 1024 if size == "full" else 64
    nodes = {"loader": _node("UNETLoader", unet_name=file, weight_dtype="default")}
    if row != "stock":
        nodes["model"] = _node(_AFTER_THE_LOADER[row][0], model=["loader", 0], **_AFTER_THE_LOADER[row][1])
    for seed, name in enumerate(("positive", "negative")):
        nodes[name] = _node("SeededPrompt", family=family, size=size, tokens=tokens, seed=seed)
    nodes["latent_image"] = _node("EmptySD3LatentImage", width=side, height=side, batch_size=1)
    links = {name: [name, 0] for name in ("positive", "negative", "latent_image")}
    settings = {"seed": 1, "steps": steps, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    nodes["timed"] = _node("KSampler", model=["loader" if row == "stock" else "model", 0], **links, **settings)
    return nodes | {"end": _node("Discard", value=["timed", 0])}


def decoding(shape: tuple[int, ...], row: str, size: str) -> dict[str, Any]:
    frames, height, width = shape if size == "full" else (shape[0], 4, 4)
    nodes = {
        "loader": _node("VAELoader", vae_name=f"{size}_wan_vae.safetensors"),
        "latent": _node("SeededVideo", frames=frames, height=height, width=width),
    }
    if row == "ours":
        nodes["vae"] = _node("VaeSpeedup", vae=["loader", 0], engine="cuda")
    vae = ["vae" if row == "ours" else "loader", 0]
    nodes["timed"] = _node("VAEDecode", samples=["latent", 0], vae=vae, again=uuid.uuid4().hex)
    return nodes | {"end": _node("Discard", value=["timed", 0])}


def time_transformer(comfyui: Any, family: str, form: str, options: argparse.Namespace) -> None:
    """The error is that of one step's latent, against the same weights computed in fp32."""
    from onediff_comfy.runner.compare import relative_error

    file = f"{options.size}_{family}{'' if form == 'bf16' else '_' + form}.safetensors"
    path = comfyui.stand_in(file)

    def run(row: str, steps: int) -> Any:
        return comfyui.run(sampling(family, file, row, options.size, steps), resample=True)

    exact, stock_ms = run("fp32", 1).latents[0], 0.0
    comfyui.free_memory()
    run("stock", 1)  # Every row's first image then finds the weights loaded.
    for row in options.rows:
        first, warm = run(row, STEPS), run(row, STEPS)
        step_ms = 1000 * statistics.median(warm.step_seconds["timed"][1:])
        stock_ms, error = step_ms if row == "stock" else stock_ms, relative_error(run(row, 1).latents[0], exact)
        cells = f"{step_ms:.1f} | {stock_ms / step_ms:.2f} | {first.seconds:.1f} | {error:.1e} |"
        print(f"| {family}, {form} | {row} | {cells}", *(report.line() for report in first.reports), flush=True)
    comfyui.free_memory()
    path.unlink()  # A full-size file takes up to 41 GB.


def time_vae(comfyui: Any, title: str, size: str) -> None:
    import torch

    from onediff_comfy.runner.compare import relative_error

    pictures, times = {}, {}
    for row in ("stock", "ours"):
        first = comfyui.run(decoding(VIDEOS[title], row, size))
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        warm = [comfyui.run(decoding(VIDEOS[title], row, size)) for _ in range(4)]
        pictures[row], times[row] = first.output("timed"), min(run.node_seconds["timed"] for run in warm)
        cells = f"{1000 * times[row]:.0f} | {times['stock'] / times[row]:.2f} | {first.seconds:.1f}"
        away = f"{relative_error(pictures[row], pictures['stock']):.1e} from stock, {worker.peak():.2f} GiB"
        print(f"| Wan VAE, {title} | {row} | {cells} | {away} |", *(r.line() for r in first.reports), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="*", choices=TOKENS_AND_CFG, default=list(TOKENS_AND_CFG))
    parser.add_argument("--forms", nargs="+", choices=("bf16", "int8", "fp8"), default=["bf16", "int8"])
    parser.add_argument("--rows", nargs="+", choices=("stock", "ours", "compiled"), default=["stock", "ours"])
    parser.add_argument("--videos", nargs="*", choices=VIDEOS, default=list(VIDEOS))
    parser.add_argument("--flags", default="", help="ComfyUI's own flags, as --flags='--highvram'")
    parser.add_argument("--size", choices=("full", "tiny"), default="full", help="tiny only tries the script out")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        empty = {name: os.path.join(caches, name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        comfyui = worker.start("ours", options.size, shlex.split(options.flags), empty)
        print("| Work | Row | ms | Stock / row | First, s | Error |\n|---|---|---|---|---|---|")
        for title in options.videos:
            time_vae(comfyui, title, options.size)
        for family in options.families:
            for form in options.forms:
                time_transformer(comfyui, family, form, options)


if __name__ == "__main__":
    main()
