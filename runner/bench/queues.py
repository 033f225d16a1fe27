"""The benchmark's workloads, which imitate a user's working day, and their ComfyUI prompts."""

from dataclasses import dataclass, replace
from typing import Any

from ..result import Prompt

Size = tuple[int, int]


@dataclass(frozen=True)
class Queue:
    title: str
    size: Size = (832, 1216)
    steps: int = 25
    cfg: float = 6.0
    long_prompt: bool = False
    lora: float = 0.0
    hires: bool = False
    """Adds a second pass of 12 steps at 1.5 times the size."""
    crops: tuple[Size, ...] = ()
    """The sizes of a detailer's crops. Each crop is encoded, sampled for 10 steps and decoded."""
    patch: tuple[str, dict[str, Any]] | None = None
    """The type and widget values of a node that patches the model."""
    sag_and_controlnet: bool = False
    batch: int = 1
    sampler: tuple[str, str] = ("dpmpp_2m", "karras")


@dataclass(frozen=True)
class Files:
    checkpoint: str
    controlnet: str = ""
    lora: str = ""
    hint: str = ""


_LORA = Queue("Another LoRA strength", lora=0.6)
_SQUARE = Queue("", (1024, 1024), 12)


def _cold_and_warm(queue: Queue, title: str) -> list[Queue]:
    return [replace(queue, title=title), replace(queue, title=f"{title}, again")]


DAY = [
    Queue("First image"),
    Queue("New seed"),
    Queue("A prompt of 154 tokens", long_prompt=True),
    Queue("A LoRA", lora=1.0),
    _LORA,
    *_cold_and_warm(replace(_LORA, hires=True), "Hires fix"),
    replace(_LORA, title="A detailer", crops=((768, 1024), (1024, 888), (696, 1024))),
    replace(_LORA, title="A detailer, other crops", crops=((1024, 744), (936, 1024), (1024, 808))),
    *_cold_and_warm(replace(_SQUARE, steps=4, cfg=1.0), "4 steps at cfg 1"),
    *_cold_and_warm(replace(_SQUARE, patch=("ImagePrompt", {})), "A patch like IPAdapter's"),
    *_cold_and_warm(replace(_SQUARE, sag_and_controlnet=True), "SAG + ControlNet"),
]

WARM = Queue("New seed", steps=10)
SHORT_DAY = [
    replace(WARM, title="First image"),
    WARM,
    replace(WARM, title="New size", size=(896, 1128)),
    replace(WARM, title="A LoRA", lora=0.25),
]
"""The workloads of `onediff-comfy bench`. Each does the same work as `WARM`, so any extra time is overhead."""


def prompt(queue: Queue, files: Files, seed: int, *, ours: bool, shrink: int = 1) -> Prompt:
    """Returns the prompt for `queue`, whose first sampler is `base`.

    `shrink` divides sizes and steps for tiny models.
    """
    nodes: Prompt = {}

    def add(name: str, kind: str, /, **inputs: Any) -> list[Any]:
        nodes[name] = {"class_type": kind, "inputs": inputs}
        return [name, 0]

    def sides(size: Size, factor: float = 1) -> dict[str, int]:
        width, height = (int(side * factor) // shrink // 8 * 8 for side in size)
        return {"width": width, "height": height}

    def sample(name: str, latent: Any, steps: int, denoise: float) -> list[Any]:
        settings = {
            "sampler_name": queue.sampler[0],
            "scheduler": queue.sampler[1],
            "cfg": queue.cfg,
            "denoise": denoise,
        }
        steps = max(2, steps // shrink)
        return add(name, "KSampler", model=model, **conds, latent_image=latent, seed=seed, steps=steps, **settings)

    def decode(name: str, samples: Any) -> list[Any]:
        picture = add(f"decode {name}", "VAEDecode", samples=samples, vae=vae)
        add(f"end {name}", "Discard", value=picture)
        return picture

    model, vae = add("checkpoint", "CheckpointLoaderSimple", ckpt_name=files.checkpoint), ["checkpoint", 2]
    texts = {"positive": "a cat on a red roof at dusk, " * (12 if queue.long_prompt else 1), "negative": "fog"}
    conds = {name: add(name, "CLIPTextEncode", text=text, clip=["checkpoint", 1]) for name, text in texts.items()}
    if ours:
        model, vae = add("unet", "ModelSpeedup", model=model), add("vae", "VaeSpeedup", vae=vae)
    if queue.lora:
        model = add("lora", "LoraLoaderModelOnly", model=model, lora_name=files.lora, strength_model=queue.lora)
    if queue.patch:
        model = add("patch", queue.patch[0], model=model, **queue.patch[1])
    if queue.sag_and_controlnet:
        model = add("sag", "SelfAttentionGuidance", model=model, scale=0.5, blur_sigma=2.0)
        net = add("net", "ControlNetLoader", control_net_name=files.controlnet)
        net = add("fast net", "ControlnetSpeedup", control_net=net) if ours else net
        hint, ranges = add("hint", "LoadImage", image=files.hint), {"start_percent": 0.0, "end_percent": 1.0}
        add("control", "ControlNetApplyAdvanced", **conds, control_net=net, image=hint, strength=0.8, **ranges)
        conds = {"positive": ["control", 0], "negative": ["control", 1]}

    samples = sample(
        "base", add("latent", "EmptyLatentImage", batch_size=queue.batch, **sides(queue.size)), queue.steps, 1.0
    )
    scaling = {"upscale_method": "nearest-exact", "crop": "disabled"}
    if queue.hires:
        larger = add("larger", "LatentUpscale", samples=samples, **scaling, **sides(queue.size, 1.5))
        samples = sample("hires", larger, 12, 0.5)
    picture = decode("picture", samples)
    for number, size in enumerate(queue.crops):
        crop = add(f"crop {number}", "ImageScale", image=picture, **scaling, **sides(size))
        latent = add(f"encode {number}", "VAEEncode", pixels=crop, vae=vae)
        decode(f"crop {number}", sample(f"detail {number}", latent, 10, 0.4))
    return nodes
