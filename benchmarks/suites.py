"""The benchmarks' workloads, by suite. A workload is one ComfyUI prompt, whose timed node has the id `base`.

The row `other` imports this against an older checkout, so what only some rows need is imported where it is used.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onediff_comfy.runner.bench import queues
from onediff_comfy.runner.bench.queues import Files, Queue
from onediff_comfy.runner.result import Prompt

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import zoo

LORA = "seeded_lora.safetensors"


@dataclass(frozen=True)
class Workload:
    title: str
    prompt: Callable[[str, int], Prompt]
    """Builds the prompt, with our nodes in it, from a model size ("full" or "tiny") and a seed."""
    is_warmed: bool = True
    """Whether two warm runs follow the first. A workload of the suite `day` runs once, after those before it."""
    is_alone: bool = False
    """Whether all other models are unloaded first."""


def node(kind: str, /, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def _stable_diffusion(queue: Queue, model: str, booster: Any, size: str, seed: int) -> Prompt:
    files = Files(f"{size}_{model}.safetensors", f"{size}_controlnet.safetensors", LORA, "edges.png")
    nodes = queues.prompt(queue, files, seed, ours=True, shrink=8 if size == "tiny" else 1)
    if booster:
        nodes |= {"booster": booster[1], "boosters": node("OneDiffModelBooster", **{booster[0]: ["booster", 0]})}
        nodes["unet"]["inputs"]["custom_booster"] = ["boosters", 0]
    return nodes


def _step(title: str, model: str = "sdxl", booster: Any = None, **changes: Any) -> Workload:
    queue = replace(Queue(title, (1024, 1024), 12, 7.0, sampler=("euler", "normal")), **changes)
    return Workload(title, partial(_stable_diffusion, queue, model, booster))


def _with_our_node(nodes: Prompt, kind: str, socket: str) -> Prompt:
    nodes["base"]["inputs"][socket] = ["ours", 0]
    return nodes | {"ours": node(kind, **{socket: ["loader", 0]}), "end": node("Discard", value=["base", 0])}


def _transformer(family: str, form: str, tokens: int, cfg: float, size: str, seed: int) -> Prompt:
    side, sides = 1024 if size == "full" else 64, ("positive", "negative")
    nodes = {
        name: node("SeededPrompt", family=family, size=size, tokens=tokens, seed=len(name) + i)
        for i, name in enumerate(sides)
    }
    nodes["latent_image"] = node("EmptySD3LatentImage", width=side, height=side, batch_size=1)
    settings = {"seed": seed, "steps": 6, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    nodes["base"] = node("KSampler", **{name: [name, 0] for name in nodes}, **settings)
    nodes["loader"] = node("UNETLoader", unet_name=f"{size}_{family}{form}.safetensors", weight_dtype="default")
    return _with_our_node(nodes, "ModelSpeedup", "model")


def _patched_flux(family: str, patch: dict[str, Any], reference: bool, size: str, seed: int) -> Prompt:
    nodes = _transformer(family, "", 512, 1, size, seed)
    nodes["patch"], nodes["base"]["inputs"]["model"] = (
        node(patch["class_type"], model=["ours", 0], **patch["inputs"]),
        ["patch", 0],
    )
    if reference:
        nodes["latent_image"]["class_type"] = "EmptyFlux2LatentImage"
        nodes["edit"] = node("ReferenceLatent", conditioning=["positive", 0], latent=["latent_image", 0])
        nodes["base"]["inputs"]["positive"] = ["edit", 0]
    return nodes


def _with_loras(family: str, form: str, kind: str | None, loras: int, side: int, size: str, seed: int) -> Prompt:
    """Samples a transformer with LoRAs. `kind` is a GGUF type to load, or None. A `side` of 0 keeps the default."""
    nodes = _transformer(family, form, *_TOKENS_AND_CFG[family], size, seed)
    nodes |= _gguf_loader(size, family, kind) if kind else {}
    nodes["latent_image"]["inputs"] |= {"width": side, "height": side} if side and size == "full" else {}
    for letter in "abc"[:loras]:
        settings = {"lora_name": f"{size}_{family}_lora_{letter}.safetensors", "strength_model": 0.8}
        nodes[f"lora {letter}"] = node("LoraLoaderModelOnly", model=nodes["base"]["inputs"]["model"], **settings)
        nodes["base"]["inputs"]["model"] = [f"lora {letter}", 0]
    return nodes


def _gguf_loader(size: str, family: str, kind: str) -> Prompt:
    return {"loader": node("UnetLoaderGGUF", unet_name=f"{size}-{family}-{kind}.gguf")}


def _gguf(family: str, kind: str, loras: int = 0, side: int = 0) -> Workload:
    title = f"{_NAMES[family]} as GGUF {kind}" + (f" at {side}x{side}" if side else "")
    title += f" with {loras} LoRAs" if loras > 1 else " with a LoRA" if loras else ""
    return Workload(title, partial(_with_loras, family, "", kind, loras, side), is_alone=True)


def _wan_gguf(size: str, seed: int) -> Prompt:
    """Samples 33 frames of 832x480 with Wan, loaded from a Q4_K file."""
    nodes = _with_our_node(zoo.sampling("WAN21_T2V", size, 1, steps=3, seed=seed), "ModelSpeedup", "model")
    return nodes | _gguf_loader(size, "WAN21_T2V", "Q4_K")


def _sdxl_gguf(size: str, seed: int) -> Prompt:
    nodes = _step("", steps=6).prompt(size, seed) | _gguf_loader(size, "sdxl", "Q8_0")
    nodes["unet"]["inputs"]["model"] = ["loader", 0]
    return nodes


def _wan_vae(frames: int, height: int, width: int, size: str, seed: int) -> Prompt:
    sides = {"height": height, "width": width} if size == "full" else {"height": 4, "width": 4}
    nodes = {"loader": node("VAELoader", vae_name=f"{size}_wan_vae.safetensors")}
    nodes |= {"latent": node("SeededVideo", frames=frames, **sides), "base": node("VAEDecode", samples=["latent", 0])}
    return _with_our_node(nodes, "VaeSpeedup", "vae")


def _patched_wan(size: str, seed: int) -> Prompt:
    """Samples 33 frames of 832x480 with Wan, patched with NAG and a chunked feed-forward."""
    nodes = _with_our_node(zoo.sampling("WAN21_T2V", size, 1, steps=3, seed=seed), "ModelSpeedup", "model")
    nodes["patch"], nodes["base"]["inputs"]["model"] = node("GuidedAndChunked", model=["ours", 0]), ["patch", 0]
    return nodes


def _from_the_zoo(name: str, size: str, seed: int, shape: int = 0) -> Prompt:
    if name in zoo.VAES:
        return _with_our_node(zoo.decoding(name, size, shape), "VaeSpeedup", "vae")
    return _with_our_node(zoo.sampling(name, size, 0, steps=4, seed=seed), "ModelSpeedup", "model")


def _upscale_with(name: str, side: int, frames: int, size: str, seed: int) -> Prompt:
    """Upscales `frames` images. With 0 frames it runs one tile, without the stock node's tiling and blending."""
    side = side if size == "full" else side // 16
    nodes = zoo.upscaling(name, size, side, side, frames or 1)
    nodes["base"]["class_type"] = "ImageUpscaleWithModel" if frames else "UpscaleOneTile"
    return _with_our_node(nodes, "UpscaleModelSpeedup", "upscale_model")


def _diffusers(size: str, seed: int) -> Prompt:
    nodes = {
        "loader": node("DiffusersPipeline", size=size),
        "base": node("DiffusersCall", steps=30 if size == "full" else 3),
    }
    return _with_our_node(nodes, "DeployPipeline", "pipeline")


_DEEP_CACHE = "deepcache_booster", node(
    "OneFlowDeepcacheBooster", cache_interval=3, cache_layer_id=0, cache_block_id=1, start_step=0, end_step=1000
)  # fmt: skip
_FP8 = "quantization_booster", node(
    "OneDiffOnlineQuantizationBooster", quantized_conv_percentage=100, quantized_linear_percentage=100,
    conv_compute_density_threshold=100, linear_compute_density_threshold=300,
)  # fmt: skip
_NAG = node("NAGuidance", nag_scale=5.0, nag_alpha=0.5, nag_tau=1.5)
_NAMES = {"flux": "Flux.1", "z_image": "Z-Image", "qwen_image": "Qwen-Image", "cosmos": "Cosmos", "sd3": "SD3"}
_TOKENS_AND_CFG = {"flux": (512, 1), "z_image": (64, 1), "qwen_image": (64, 1), "cosmos": (512, 4), "sd3": (154, 4)}

SUITES: dict[str, dict[str, Workload]] = {
    "day": {
        f"day{number}": Workload(queue.title, partial(_stable_diffusion, queue, "sdxl", None), is_warmed=False)
        for number, queue in enumerate(queues.DAY)
    },
    "steps": {
        "plain": _step("SDXL"),
        "headline": _step("SDXL with SAG and a ControlNet", sag_and_controlnet=True),
        "pag": _step("PAG", patch=("PerturbedAttentionGuidance", {"scale": 3.0})),
        "freeu": _step("FreeU", patch=("FreeU_V2", {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2})),
        "opaque": _step("A Python patch in 70 layers", patch=("ImagePrompt", {})),
        "portrait": _step("832x1216", size=(832, 1216)),
        "batch4": _step("Batch 4", batch=4, steps=6),
        "large": _step("2048x2048", size=(2048, 2048), steps=5),
        "lora": _step("LoRA", lora=1.0),
        "large_channels": _step("A few large channels", patch=("LargeChannels", {}), steps=2),
        "checkpoint": _step("Second checkpoint", "sdxl_b"),
        "sd15": _step("SD 1.5 at 512", "sd15", size=(512, 512)),
    },
    "boosters": {
        "plain30": _step("Plain SDXL, 30 steps", steps=30),
        "deepcache": _step("DeepCache 3, 30 steps, lossy", booster=_DEEP_CACHE, steps=30),
        "fp8": _step("fp8, lossy", booster=_FP8),
    },
    "transformers": {
        family + form: Workload(
            _NAMES[family] + form.replace("_", " in "), partial(_transformer, family, form, *settings), is_alone=True
        )
        for family, settings in _TOKENS_AND_CFG.items()
        for form in ("", "_int8", "_fp8")
    },
    "patched": {
        "flux_nag": Workload("Flux with NAG", partial(_patched_flux, "flux", _NAG, False), is_alone=True),
        "flux_large_channels": Workload(
            "Flux with a few large channels",
            partial(_patched_flux, "flux", node("LargeChannels"), False),
            is_alone=True,
        ),
        "flux_kv": Workload(
            "Flux 2 with KV Cache", partial(_patched_flux, "flux2", node("FluxKVCache"), True), is_alone=True
        ),
        "wan_nag": Workload("Wan with NAG and a chunked feed-forward", _patched_wan, is_alone=True),
    },
    "gguf": {
        "flux_q4k": _gguf("flux", "Q4_K"),
        "flux_q4k_lora": _gguf("flux", "Q4_K", loras=1),
        "flux_q8": _gguf("flux", "Q8_0"),
        "flux_q8_lora": _gguf("flux", "Q8_0", loras=1),
        "flux_q5k": _gguf("flux", "Q5_K"),
        "flux_q6k": _gguf("flux", "Q6_K"),
        "flux_q4k_3loras": _gguf("flux", "Q4_K", loras=3),
        "flux_q4k_512": _gguf("flux", "Q4_K", loras=1, side=512),
        "qwen_image_q4k": _gguf("qwen_image", "Q4_K"),
        "z_image_q4k": _gguf("z_image", "Q4_K"),
        "wan_q4k": Workload("Wan as GGUF Q4_K", _wan_gguf, is_alone=True),
        "sdxl_q8": Workload("SDXL as GGUF Q8_0", _sdxl_gguf, is_alone=True),
    },
    "streamed": {
        f"flux{form}_lora": Workload(
            f"flux{form} with a LoRA", partial(_with_loras, "flux", form, None, 1, 0), is_alone=True
        )
        for form in ("_int8", "_fp8")
    },
    "vaes": {
        "wan_picture": Workload("Wan's VAE, 1024x1024", partial(_wan_vae, 1, 128, 128), is_alone=True),
        "wan_video": Workload("Wan's VAE, 17 frames of 832x480", partial(_wan_vae, 5, 60, 104), is_alone=True),
        "seedvr2_picture": Workload("SeedVR2's VAE, 1024x1024", partial(_from_the_zoo, "seedvr2_vae"), is_alone=True),
        "seedvr2_video": Workload(
            "SeedVR2's VAE, 9 frames of 832x480", partial(_from_the_zoo, "seedvr2_vae", shape=1), is_alone=True
        ),
    },
    "found": {
        name: Workload(title, partial(_from_the_zoo, name), is_alone=True)
        for name, title in [
            ("Krea2", "Krea 2"),
            ("LTXAV", "LTX-2"),
            ("MiniMaxH3", "MiniMax H3"),
            ("WAN21_T2V", "Wan"),
            ("wan22_vae", "Wan 2.2's VAE"),
            ("ltx_vae", "LTX's VAE"),
        ]
    },
    "upscalers": {
        name: Workload(title, partial(_upscale_with, "ESRGAN", side, frames), is_alone=True)
        for name, title, side, frames in [
            ("esrgan", "A 4x ESRGAN on 1024x1024", 1024, 1),
            ("esrgan_512", "A 4x ESRGAN on 512x512", 512, 1),
            ("esrgan_video", "A 4x ESRGAN on 16 frames of 352x352", 352, 16),
        ]
    }
    | {
        name: Workload(f"{name} on one tile", partial(_upscale_with, name, 512, 0), is_alone=True)
        for name, entry in zoo.UPSCALERS.items()
        if entry.full is not None
    },
    "pipelines": {"diffusers": Workload("Diffusers' SDXL ControlNet img2img", _diffusers, is_alone=True)},
}
WORKLOADS = {name: workload for suite in SUITES.values() for name, workload in suite.items()}

_MODEL_NODES = {
    "stock": None,
    "switch": None,
    "highvram": None,
    "fp32": None,
    "peer": "PeerModel",
    "compiled": "TorchCompileModel",
}
_OUR_SOCKETS = {
    "ModelSpeedup": "model",
    "ControlnetSpeedup": "control_net",
    "VaeSpeedup": "vae",
    "DeployPipeline": "pipeline",
}
_OUR_SOCKETS["UpscaleModelSpeedup"] = "upscale_model"


def for_row(nodes: Prompt, row: str) -> Prompt:
    """Replaces our nodes in a prompt with the row's own, or with pass-through nodes."""
    for key, each in list(nodes.items()) if row in _MODEL_NODES else ():
        if socket := _OUR_SOCKETS.get(each["class_type"]):
            kind = (
                _MODEL_NODES[row]
                if socket == "model"
                else "PeerControlNet"
                if (row, socket) == ("peer", "control_net")
                else None
            )
            source, widgets = each["inputs"][socket], {"backend": "inductor"} if row == "compiled" else {}
            nodes[key] = node(kind, **{socket: source}, **widgets) if kind else node("Unchanged", value=source)
    if row == "switch":
        from onediff_comfy.host.switch.rewrite import with_marker

        return with_marker(nodes)
    return nodes
