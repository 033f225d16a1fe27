"""What the speed benchmark runs, as ComfyUI prompts."""

from dataclasses import dataclass, replace
from typing import Any

STEPS = 12
LORA = "seeded_lora.safetensors"


@dataclass(frozen=True)
class Work:
    title: str
    width: int = 1024
    height: int = 1024
    batch: int = 1
    family: str = "sdxl"
    variant: str = ""
    control: bool = False
    patch: tuple[str, dict[str, Any]] | None = None
    booster: tuple[str, str, dict[str, int]] | None = None
    steps: int = STEPS


_SAG = "SelfAttentionGuidance", {"scale": 0.5, "blur_sigma": 2}
_DEEP_CACHE = "deepcache_booster", "OneFlowDeepcacheBooster", {
    "cache_interval": 3, "cache_layer_id": 0, "cache_block_id": 1, "start_step": 0, "end_step": 1000,
}  # fmt: skip
_FP8 = "quantization_booster", "OneDiffOnlineQuantizationBooster", {
    "quantized_conv_percentage": 100, "quantized_linear_percentage": 100,
    "conv_compute_density_threshold": 100, "linear_compute_density_threshold": 300,
}  # fmt: skip

WORKS = {
    "headline": Work("SAG + ControlNet", control=True, patch=_SAG),
    "plain": Work("Plain SDXL"),
    "pag": Work("PAG", patch=("PerturbedAttentionGuidance", {"scale": 3.0})),
    "freeu": Work("FreeU", patch=("FreeU_V2", {"b1": 1.3, "b2": 1.4, "s1": 0.9, "s2": 0.2})),
    "opaque": Work("Opaque patch in 70 layers", patch=("ImagePrompt", {})),
    "portrait": Work("832x1216", 832, 1216),
    "batch4": Work("Batch 4", batch=4, steps=6),
    "large": Work("2048x2048", 2048, 2048, steps=5),
    "lora": Work("LoRA", patch=("LoraLoaderModelOnly", {"lora_name": LORA, "strength_model": 1.0})),
    "checkpoint": Work("Second checkpoint", variant="_b"),
    "plain30": Work("Plain SDXL, 30 steps", variant="_b", steps=30),
    "deepcache": Work("DeepCache 3, 30 steps, lossy", variant="_b", booster=_DEEP_CACHE, steps=30),
    "fp8": Work("fp8, lossy", variant="_b", booster=_FP8),
    "sd15": Work("SD 1.5 at 512", 512, 512, family="sd15"),
}


def checkpoint_name(work: Work, size: str) -> str:
    return f"{size}_{work.family}{work.variant}.safetensors"


def prompt(work: Work, row: str, size: str) -> dict[str, Any]:
    """`row` says whose speed-up nodes it has: ours, the peer's, or none."""
    if size == "tiny":
        work = replace(work, width=work.width // 8, height=work.height // 8, steps=4)
    nodes: dict[str, Any] = {}

    def add(name: str, kind: str, /, **inputs: Any) -> list[Any]:
        nodes[name] = {"class_type": kind, "inputs": inputs}
        return [name, 0]

    model = add("checkpoint", "CheckpointLoaderSimple", ckpt_name=checkpoint_name(work, size))
    vae = ["checkpoint", 2]
    positive, negative = (add(text, "CLIPTextEncode", text=text, clip=["checkpoint", 1]) for text in ("cat", "dog"))
    model = add("probe", "FirstCall", model=model)
    if row == "ours":
        extra = {}
        if work.booster:
            socket, kind, widgets = work.booster
            extra["custom_booster"] = add(
                "boosters", "OneDiffModelBooster", **{socket: add("booster", kind, **widgets)}
            )
        model, vae = add("unet", "ModelSpeedup", model=model, **extra), add("vae", "VaeSpeedup", vae=vae)
    elif row == "peer":
        model = add("unet", "PeerModel", model=model)
    if work.patch:
        model = add("patch", work.patch[0], model=model, **work.patch[1])
    if work.control:
        net = add("net", "ControlNetLoader", control_net_name=f"{size}_controlnet.safetensors")
        if speedup := {"ours": "ControlnetSpeedup", "peer": "PeerControlNet"}.get(row):
            net = add("fast net", speedup, control_net=net)
        hint = add("hint", "LoadImage", image="edges.png")
        ranges = {"strength": 0.8, "start_percent": 0.0, "end_percent": 1.0}
        add(
            "control",
            "ControlNetApplyAdvanced",
            positive=positive,
            negative=negative,
            control_net=net,
            image=hint,
            **ranges,
        )
        positive, negative = ["control", 0], ["control", 1]
    latent = add("latent", "EmptyLatentImage", width=work.width, height=work.height, batch_size=work.batch)
    sampling = {
        "seed": 1,
        "steps": work.steps,
        "cfg": 7.0,
        "sampler_name": "euler",
        "scheduler": "normal",
        "denoise": 1,
    }
    samples = add(
        "sampler", "KSampler", model=model, positive=positive, negative=negative, latent_image=latent, **sampling
    )
    add("end", "Discard", value=add("decode", "VAEDecode", samples=samples, vae=vae))
    return nodes
