import pytest


def latent(comfyui, prompt):
    return comfyui.run(prompt).latents[0]


@pytest.mark.parametrize(
    "family, host_class",
    [
        ("sdxl", "SDXL"),
        ("sdxl_inpaint", "SDXL"),
        ("ssd1b", "SDXL"),
        ("refiner", "SDXLRefiner"),
        ("sd15", "BaseModel"),
        ("sd15_inpaint", "BaseModel"),
        ("sd2", "BaseModel"),
    ],
)
def test_a_family_loads_whole_and_samples(comfyui, prompt, caplog, family, host_class):
    comfyui.free_memory()
    prompt["checkpoint"]["inputs"]["ckpt_name"] = f"tiny_{family}.safetensors"
    prompt["controlnet"]["inputs"]["control_net_name"] = (
        f"tiny_{family.removesuffix('_inpaint')}_controlnet.safetensors"
    )

    result = comfyui.run(prompt)

    assert type(result.output("checkpoint").model).__name__ == host_class
    assert result.latents[0].isfinite().all() and result.output("decode").std() > 0.01
    assert not caplog.messages  # The loaders warn of missing weights, and the UNet of residuals that do not fit.
