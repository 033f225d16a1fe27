"""Prompts in API format that run an entry of the zoo. The node `base` takes its model or VAE from `loader`."""

from typing import Any

from onediff_comfy.runner.result import Prompt


def sampling(name: str, size: str, shape: int, *, form: str = "", steps: int = 2, seed: int = 1) -> Prompt:
    sampler = _node(
        "KSampler", model=["loader", 0], positive=["positive", 0], negative=["negative", 0], latent_image=["latent", 0],
        seed=seed, steps=steps, cfg=1.0 if size == "full" else 3.0, sampler_name="euler", scheduler="simple",
        denoise=1.0,
    )  # fmt: skip
    return _with_latent(sampler, name, size, shape) | {
        "loader": _node("ZooModel", name=name, size=size, form=form),
        "positive": _node("ZooPrompt", name=name, size=size, seed=2 * seed, shape=shape),
        "negative": _node("ZooPrompt", name=name, size=size, seed=2 * seed + 1, shape=shape),
    }


def decoding(name: str, size: str, shape: int) -> Prompt:
    decoder = _node("VAEDecode", vae=["loader", 0], samples=["latent", 0])
    return _with_latent(decoder, name, size, shape) | {"loader": _node("ZooVae", name=name, size=size)}


def encoding(name: str, size: str, shape: int) -> Prompt:
    """Returns a prompt that decodes a latent in the node `decoded`, and encodes the result with the same VAE."""
    prompt = decoding(name, size, shape)
    return prompt | {"decoded": prompt["base"], "base": _node("VAEEncode", vae=["loader", 0], pixels=["decoded", 0])}


def upscaling(name: str, size: str, height: int, width: int, frames: int = 1) -> Prompt:
    return {
        "loader": _node("ZooUpscaler", name=name, size=size),
        "picture": _node("ZooPicture", frames=frames, height=height, width=width),
        "base": _node("ImageUpscaleWithModel", upscale_model=["loader", 0], image=["picture", 0]),
        "end": _node("Discard", value=["base", 0]),
    }


def _with_latent(base: dict[str, Any], name: str, size: str, shape: int) -> Prompt:
    latent = _node("ZooLatent", name=name, size=size, shape=shape)
    return {"latent": latent, "base": base, "end": _node("Discard", value=["base", 0])}


def _node(class_type: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": class_type, "inputs": inputs}
