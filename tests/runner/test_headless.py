import gc
import os
import pickle
import weakref

import pytest
from PIL import Image

from onediff_comfy.runner.boot import environment_flags
from onediff_comfy.runner.errors import Interrupted, NodeError, RunnerError, UnknownNode
from onediff_comfy.runner.headless import Headless


class Act:
    """An output node that raises, cancels or shows its text, depending on that text."""

    RETURN_TYPES = ()
    FUNCTION = "act"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING", {})}, "hidden": {"node_id": "UNIQUE_ID"}}

    def act(self, text, node_id):
        import comfy.model_management
        import server

        if text == "raise":
            raise ZeroDivisionError("no good")
        if text == "cancel":
            raise comfy.model_management.InterruptProcessingException
        server.PromptServer.instance.send_progress_text(text, node_id)
        return ()


@pytest.fixture
def act(comfyui):
    comfyui.add_nodes({"Act": Act})
    return lambda text: comfyui.run({"7": {"class_type": "Act", "inputs": {"text": text}}})


def test_a_run_gives_outputs_pictures_and_times(comfyui, prompt):
    comfyui.free_memory()
    result = comfyui.run(prompt)

    (latent,) = result.latents
    assert latent is result.output("sampler")["samples"]
    assert latent.shape == (1, 4, 8, 8) and latent.isfinite().all()
    (picture,) = result.images
    assert picture.parent == comfyui.outputs and Image.open(picture).size == (64, 64)
    assert len(result.step_seconds["sampler"]) == 2
    assert list(result.node_seconds)[-3:] == ["sampler", "decode", "save"]


def test_a_second_run_repeats_only_what_changed(comfyui, prompt):
    first = comfyui.run(prompt)
    same = comfyui.run(prompt)
    assert not same.node_seconds and same.images == first.images and same.latents[0] is first.latents[0]

    again = comfyui.run(prompt, resample=True)
    assert list(again.node_seconds) == ["sampler", "decode", "save"]
    assert again.latents[0].equal(first.latents[0])


def test_free_memory_releases_the_models(comfyui, prompt):
    model = weakref.ref(comfyui.run(prompt).output("checkpoint").model)
    gc.collect()
    assert model() is not None
    comfyui.free_memory()
    assert model() is None


def test_a_node_that_no_output_needs_has_no_value(comfyui, prompt):
    prompt["spare"] = {"class_type": "EmptyLatentImage", "inputs": {"width": 24, "height": 24, "batch_size": 1}}
    with pytest.raises(KeyError, match="node spare did not run"):
        comfyui.run(prompt).output("spare")


def test_the_text_that_a_node_shows_is_kept(act):
    assert act("grüß dich").statuses == {"7": "grüß dich"}


def test_a_node_that_raises_is_named_and_the_next_run_works(act):
    with pytest.raises(NodeError, match=r"^node 7 \(Act\): ZeroDivisionError: no good$") as caught:
        act("raise")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert act("fine").statuses == {"7": "fine"}


def test_a_cancelled_run_is_not_a_failure_of_the_node(act):
    with pytest.raises(Interrupted, match="node 7"):
        act("cancel")


@pytest.mark.parametrize(
    "node, name, value, message",
    [
        ("checkpoint", "ckpt_name", "absent.safetensors", r"the model absent.safetensors is not in .*checkpoints$"),
        ("picture", "image", "absent.png", "absent.png"),
        ("sampler", "steps", 0, "smaller than min of 1: steps"),
        ("sampler", "sampler_name", "oiler", "oiler"),
        ("sampler", "model", ["checkpoint", 1], r"received_type\(CLIP\)"),
        ("controlnet", "control_net_name", "tiny_sd15_controlnet.safetensors", "another family .* 32 wide.* 64"),
        ("save", "filename_prefix", "../escaped", "outside the output folder"),
    ],
)
def test_a_bad_input_names_its_node_and_the_cause(comfyui, prompt, node, name, value, message):
    prompt[node]["inputs"][name] = value
    with pytest.raises(NodeError, match=message) as caught:
        comfyui.run(prompt)
    assert caught.value.node_id == node


def test_an_sdxl_controlnet_on_sd15_is_named(comfyui, prompt):
    prompt["checkpoint"]["inputs"]["ckpt_name"] = "tiny_sd15.safetensors"
    with pytest.raises(NodeError, match=r"node controlnet .* tiny_controlnet\.safetensors is for another family"):
        comfyui.run(prompt)


def test_every_missing_model_is_listed(comfyui, prompt):
    prompt["checkpoint"]["inputs"]["ckpt_name"] = "one.safetensors"
    prompt["controlnet"]["inputs"]["control_net_name"] = "two.safetensors"
    with pytest.raises(NodeError, match=r"one\.safetensors.*\nnode controlnet .*two\.safetensors"):
        comfyui.run(prompt)


def test_one_invalid_output_stops_the_run_though_a_server_would_skip_it(comfyui, prompt):
    prompt["second"] = {"class_type": "PreviewImage", "inputs": {}}
    with pytest.raises(NodeError, match=r"node second .* missing: images"):
        comfyui.run(prompt)


def test_a_workflow_without_outputs_is_refused(comfyui, prompt):
    del prompt["save"]
    with pytest.raises(RunnerError, match="no output node"):
        comfyui.run(prompt)


def test_an_unknown_node_is_named(comfyui, prompt):
    prompt["decode"]["class_type"] = "Nonesuch"
    with pytest.raises(UnknownNode, match=r"node decode \(Nonesuch\)"):
        comfyui.run(prompt)


def test_a_pack_that_cannot_load_says_why(comfyui, tmp_path):
    (tmp_path / "__init__.py").write_text("import an_absent_module")
    with pytest.raises(RunnerError, match="No module named 'an_absent_module'"):
        comfyui.load_pack(tmp_path)
    with pytest.raises(RunnerError, match="there is no pack nonesuch"):
        comfyui.load_pack("nonesuch")


def test_comfyui_starts_only_once(comfyui):
    with pytest.raises(RunnerError, match="only once"):
        Headless(comfyui.folder)


@pytest.mark.parametrize("error", [Interrupted, NodeError])
def test_a_run_that_stops_leaves_no_dead_model_entry(comfyui, prompt, monkeypatch, error):
    import comfy.model_management
    import latent_preview

    def stop(*_):
        raise comfy.model_management.InterruptProcessingException if error is Interrupted else ZeroDivisionError

    patched = comfyui.prompt(prompt)
    for name, source in (("first", "checkpoint"), ("second", "first")):
        patched[name] = {"class_type": "RescaleCFG", "inputs": {"model": [source, 0], "multiplier": 0.5}}
    patched["sampler"]["inputs"]["model"] = ["second", 0]
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(latent_preview, "prepare_callback", lambda *_: stop)
        comfyui.run(patched)
    prompt["decode"]["inputs"]["samples"] = ["empty", 0]
    comfyui.run(prompt)
    gc.collect()
    assert all(entry.model is not None for entry in comfy.model_management.current_loaded_models)


@pytest.mark.parametrize(
    "node, folder, content",
    [
        ("checkpoint", "checkpoints", "cut"),
        ("checkpoint", "checkpoints", "empty"),
        ("checkpoint", "checkpoints", "tiny_controlnet"),
        ("checkpoint", "checkpoints", "unet"),
        ("controlnet", "controlnet", "cut"),
        ("controlnet", "controlnet", "tiny_lora"),
    ],
)
def test_damaged_or_wrong_kind_of_model_file_is_named(comfyui, prompt, node, folder, content):
    from safetensors.torch import load_file, save_file

    path, whole = comfyui.models / folder / f"my-{content}.safetensors", comfyui.stand_in("tiny_sdxl.safetensors")
    if content == "unet":
        save_file({key: value for key, value in load_file(whole).items() if key.startswith("model.")}, path)
    elif content.startswith("tiny"):
        path.write_bytes(comfyui.stand_in(f"{content}.safetensors").read_bytes())
    else:
        path.write_bytes(whole.read_bytes()[: 1_000_000 if content == "cut" else 0])
    prompt[node]["inputs"] = dict.fromkeys(prompt[node]["inputs"], path.name)
    try:
        with pytest.raises(NodeError, match=rf"^node {node} [^:]*: (cannot load )?{path.name}"):
            comfyui.run(prompt)
    finally:
        path.unlink()


def test_an_isolated_comfyui_has_a_custom_nodes_folder(comfyui):
    import folder_paths

    assert [os.listdir(folder) for folder in folder_paths.get_folder_paths("custom_nodes")] == [[]]


def test_the_flags_in_the_environment_keep_their_backslashes(monkeypatch):
    monkeypatch.setenv("COMFYUI_ARGS", r"""--a C:\ComfyUI\new#1 --b "D:\My models\" --c='\\nas\a b' """)
    assert environment_flags() == ["--a", r"C:\ComfyUI\new#1", "--b", "D:\\My models\\", r"--c=\\nas\a b"]
    monkeypatch.setenv("COMFYUI_ARGS", '--a "open')
    with pytest.raises(RunnerError, match="COMFYUI_ARGS: No closing quotation"):
        environment_flags()
