from PIL import Image


def test_a_run_gives_outputs_pictures_and_times(comfyui, prompt):
    result = comfyui.run(prompt)

    (latent,) = result.latents
    assert latent is result.output("sampler")["samples"]
    assert latent.shape == (1, 4, 8, 8) and latent.isfinite().all()
    (picture,) = result.images
    assert picture.parent == comfyui.outputs and Image.open(picture).size == (64, 64)
    assert len(result.step_seconds["sampler"]) == 2
    assert list(result.node_seconds)[-3:] == ["sampler", "decode", "save"]
