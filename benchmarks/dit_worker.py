"""One model of the transformers' benchmark: a ComfyUI of its own, in a process of its own."""

import statistics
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
VIDEOS = {"picture": (1, 128, 128), "video": (5, 60, 104)}
"""The latents of 1024x1024, and of 17 frames of 832x480."""
STEPS = 6

_AFTER_THE_LOADER = {
    "ours": ("ModelSpeedup", {"engine": "cuda"}),
    "compiled": ("TorchCompileModel", {"backend": "inductor"}),
    "fp32": ("ModelComputeDtype", {"dtype": "fp32"}),
}
_DEPTHS = {
    "flux": ("depth", "depth_single_blocks"),
    "z_image": ("n_layers",),
    "qwen_image": ("num_layers",),
    "cosmos": ("num_blocks",),
}
"""SD3's depth also sets its width, so it keeps all its blocks."""

_state: dict[str, Any] = {}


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
        "loader": _node("Fp32VaeLoader" if row == "fp32" else "VAELoader", vae_name=f"{size}_wan_vae.safetensors"),
        "latent": _node("SeededVideo", frames=frames, height=height, width=width),
    }
    if row == "ours":
        nodes["vae"] = _node("VaeSpeedup", vae=["loader", 0], engine="cuda")
    vae = ["vae" if row == "ours" else "loader", 0]
    nodes["timed"] = _node("VAEDecode", samples=["latent", 0], vae=vae, again=uuid.uuid4().hex)
    return nodes | {"end": _node("Discard", value=["timed", 0])}


def start(model: str, form: str, size: str, depth: float, flags: list[str], environment: dict[str, str]) -> None:
    """`model` is a family, or "wan_vae", whose `form` is one of `VIDEOS`."""
    from onediff_comfy.runner.standins.transformers import TRANSFORMERS

    for name in _DEPTHS.get(model, ()):
        config = TRANSFORMERS[model][size].config
        config[name] = max(1, round(depth * config[name]))
    comfyui = worker.start("ours", size, flags, environment)
    file = f"{size}_{model}{'_' + form if form in ('int8', 'fp8') else ''}.safetensors"
    _state.update(comfyui=comfyui, model=model, form=form, size=size, file=file, path=comfyui.stand_in(file))


def _run(row: str, steps: int = STEPS) -> Any:
    comfyui, model, size = _state["comfyui"], _state["model"], _state["size"]
    if model == "wan_vae":
        return comfyui.run(decoding(VIDEOS[_state["form"]], row, size))
    return comfyui.run(sampling(model, _state["file"], row, size, steps), resample=True)


def _result(row: str) -> Any:
    run = _run(row, 1)
    return run.output("timed") if _state["model"] == "wan_vae" else run.latents[0]


def prepare(row: str) -> float:
    """Gives the seconds of a first run. Stock's process computes the result in fp32, and leaves the card again."""
    import comfy.model_management

    seconds = _run(row, 1).seconds
    if row == "stock":
        _state["exact"] = _result("fp32")
        unload()
    comfy.model_management.soft_empty_cache()  # The other models share the card.
    return seconds


def unload() -> int:
    """Gives the bytes of the model's file."""
    _state["comfyui"].free_memory()
    return _state["path"].stat().st_size


def measure(row: str) -> dict[str, Any]:
    """A first run, which loads the weights, and two warm ones. The error is that of one step or decode."""
    import torch

    from onediff_comfy.runner.compare import relative_error

    if row != "compiled":
        unload()
    first = _run(row)
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    warm = [_run(row) for _ in range(2)]
    steps = [seconds for run in warm for seconds in run.step_seconds.get("timed", ())[1:]]
    return {
        "ms": 1000 * (statistics.median(steps) if steps else min(run.node_seconds["timed"] for run in warm)),
        "first_s": first.seconds,
        "warm_s": min(run.seconds for run in warm),
        "peak_gib": worker.peak(),
        "error": relative_error(_result(row), _state["exact"]) if "exact" in _state else float("nan"),
        "status": [report.line() for run in (first, warm[-1]) for report in run.reports],
    }


def profile(row: str) -> dict[str, Any]:
    return worker.timeline(lambda: _run(row))
