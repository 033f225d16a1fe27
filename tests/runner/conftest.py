import pytest


@pytest.fixture
def prompt():
    """SDXL with a ControlNet on stand-ins, with stock nodes only."""

    def node(class_type, **inputs):
        return {"class_type": class_type, "inputs": inputs}

    return {
        "checkpoint": node("CheckpointLoaderSimple", ckpt_name="tiny_sdxl.safetensors"),
        "positive": node("CLIPTextEncode", clip=["checkpoint", 1], text="a house"),
        "negative": node("CLIPTextEncode", clip=["checkpoint", 1], text=""),
        "picture": node("LoadImage", image="edges.png"),
        "controlnet": node("ControlNetLoader", control_net_name="tiny_controlnet.safetensors"),
        "apply": node(
            "ControlNetApply",
            conditioning=["positive", 0],
            control_net=["controlnet", 0],
            image=["picture", 0],
            strength=1.0,
        ),
        "empty": node("EmptyLatentImage", width=64, height=64, batch_size=1),
        "sampler": node(
            "KSampler",
            model=["checkpoint", 0],
            positive=["apply", 0],
            negative=["negative", 0],
            latent_image=["empty", 0],
            seed=1,
            steps=2,
            cfg=7.0,
            sampler_name="euler",
            scheduler="normal",
            denoise=1.0,
        ),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["checkpoint", 2]),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="test"),
    }
