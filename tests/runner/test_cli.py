"""Tests the commands in the shared ComfyUI. test_installed.py runs them in subprocesses."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
from PIL import Image

from onediff_comfy.runner.cli import doctor, main, run

SMALL = [f"--set={value}" for value in ("KSampler.steps=2", "EmptyLatentImage.width=64", "EmptyLatentImage.height=64")]


@pytest.fixture
def cli(comfyui, prompt, monkeypatch, tmp_path, capsys):
    """Returns a function that runs a command, after writing the current `prompt` fixture to `workflow.json`."""
    for command in (run, doctor):
        monkeypatch.setattr(command, "Headless", lambda *args, **kwargs: comfyui)
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        comfyui.free_memory()
        shutil.rmtree(comfyui.outputs)
        comfyui.outputs.mkdir()
        (tmp_path / "workflow.json").write_text(json.dumps(prompt))
        status = main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=json.loads(out) if "--json" in arguments else None)

    return call


def saved_inputs(done):
    (file,) = done.json["files"]
    return {node: value["inputs"] for node, value in json.loads(Image.open(file).info["prompt"]).items()}


def test_our_workflow_runs_on_stand_ins_and_says_that_it_is_noise(cli, tmp_path):
    done = cli("run", "--compare", *SMALL)

    assert done.status == 0, done.err
    assert [path.name for path in (tmp_path / "output").iterdir()] == ["sdxl_sag_controlnet_00001_.png"]
    for words in ("The picture is noise", "UNet", "ControlNet", "error against stock", "times stock's speed"):
        assert words in done.out


def test_the_json_report_has_the_public_keys(cli):
    report = cli("run", "workflow.json", "--compare", "--json").json
    keys = "comfyui files reports seconds node_seconds step_seconds compare stand_ins"
    assert report.keys() >= set(keys.split())
    assert report["compare"].keys() >= {"error", "step_ratio", "step_seconds", "warm_seconds"}


def test_a_second_run_overwrites_nothing_even_where_comfyui_would(cli, tmp_path):
    for seed in (1, 2):
        cli("run", "workflow.json", "--set", "save.filename_prefix=%batch_num%", "--set", f"sampler.seed={seed}")
    assert len({path.read_bytes() for path in (tmp_path / "output").iterdir()}) == 2


def test_a_saved_picture_runs_again_to_the_same_picture(cli):
    (first,) = cli("run", "workflow.json", "--json").json["files"]
    (second,) = cli("run", first, "--json").json["files"]
    assert first != second and Image.open(first).tobytes() == Image.open(second).tobytes()


def test_set_finds_a_node_by_id_title_or_type_and_reads_the_value_by_its_type(cli, prompt):
    prompt["positive"]["_meta"] = {"title": "Prompt 1.0"}
    sets = ["Prompt 1.0.text=a=b.c", "negative.text=12", "KSampler.seed=12", "sampler.cfg=2"]

    inputs = saved_inputs(cli("run", "workflow.json", "--json", *(f"--set={value}" for value in sets)))

    assert (inputs["positive"]["text"], inputs["negative"]["text"]) == ("a=b.c", "12")
    assert (inputs["sampler"]["seed"], inputs["sampler"]["cfg"]) == (12, 2.0)


@pytest.mark.parametrize(
    "override, node, words",
    [
        ("nonesuch.seed=1", None, "no node is called 'nonesuch'"),
        ("CLIPTextEncode.text=a", None, "Choose an id from positive (CLIPTextEncode), negative"),
        ("sampler.sed=1", "sampler", "those are: seed, steps"),
        ("sampler.model=1", "sampler", "not an input that can be set"),
        ("sampler.seed=1.5", "sampler", "seed must be a whole number"),
        ("sampler.cfg=nan", "sampler", "cfg must be a number"),
        ("sampler.steps=0", "sampler", "smaller than min"),
        ("checkpoint.ckpt_name=mine.safetensors", "checkpoint", "the model mine.safetensors is not in"),
    ],
)
def test_a_failure_is_one_message_and_writes_nothing(cli, tmp_path, override, node, words):
    done = cli("run", "workflow.json", "--json", "--set", override)

    assert (done.status, done.json["node"]) == (1, node)
    assert words in done.json["error"] and done.err == f"error: {done.json['error']}\n"
    assert not (tmp_path / "output").exists()


def test_a_malformed_set_is_a_usage_error(cli, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli("run", "--set", "seed=1")
    assert "NODE.INPUT=VALUE" in capsys.readouterr().err


def test_broken_json_is_named(cli, tmp_path):
    (tmp_path / "broken.json").write_text('{"nodes": [')
    done = cli("run", "broken.json")
    assert done.status == 1 and "broken.json: not valid JSON" in done.err


def test_named_workflow_gets_no_stand_ins_by_default(cli):
    done = cli("run", str(run.OUR_WORKFLOW))
    assert done.status == 1 and "sd_xl_base_1.0.safetensors is not in" in done.err


def test_stand_ins_match_the_model_family_and_keep_the_aspect_ratio(cli, prompt):
    prompt["checkpoint"]["inputs"]["ckpt_name"] = "v1-5-pruned-emaonly.ckpt"
    prompt["picture"]["inputs"]["image"] = "absent.png"
    prompt["vae"] = {"class_type": "VAELoader", "inputs": {"vae_name": "absent.safetensors"}}
    prompt["decode"]["inputs"]["vae"] = ["vae", 0]
    prompt["empty"]["inputs"].update(width=2048, height=512)

    done = cli("run", "workflow.json", "--json", "--stand-ins", "tiny")

    inputs = saved_inputs(done)
    assert done.json["stand_ins"] == "tiny" and Image.open(done.json["files"][0]).size == (256, 64)
    assert inputs["checkpoint"]["ckpt_name"] == "tiny_sd15.safetensors"
    assert inputs["controlnet"]["control_net_name"] == "tiny_sd15_controlnet.safetensors"


def test_an_engine_that_does_not_exist_is_refused(cli):
    done = cli("run", "--engine", "steam")
    assert done.status == 1 and "steam" in done.err and "ModelSpeedup" in done.err


def test_another_pack_is_loaded_when_it_is_named(cli, prompt, tmp_path):
    (tmp_path / "renamed.py").write_text(
        "import nodes\nNODE_CLASS_MAPPINGS = {'Dec': type('Dec', (nodes.VAEDecode,), {})}"
    )
    prompt["decode"]["class_type"] = "Dec"

    assert "--pack" in cli("run", "workflow.json").err
    assert cli("run", "workflow.json", "--pack", "renamed.py").status == 0


def test_ctrl_c_stops_the_run(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(
        run, "_show_progress", lambda _, node: node == "sampler" and os.kill(os.getpid(), signal.SIGINT)
    )
    done = cli("run", "workflow.json")
    assert done.status == 130 and "interrupted at node sampler" in done.err
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize("swallowed", [False, True])
def test_sigterm_unwinds_so_that_the_process_cleans_up(cli, monkeypatch, tmp_path, swallowed):
    def terminate(*_):
        assert signal.getsignal(signal.SIGTERM) is not before
        with contextlib.suppress(BaseException if swallowed else ()):
            signal.raise_signal(signal.SIGTERM)
        signal.pause()

    before = signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(run, "_show_progress", terminate)
    done = cli("run", "workflow.json")
    assert (done.status, done.err.splitlines()[-1]) == (143, "error: terminated")
    assert not (tmp_path / "output").exists() and signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize(
    "prefix", ["", ".", "..", "a/", "a/../b", "/etc/x", "a\0b", "\udc80", "\ud800", "x" * 300, "a\nb"], ids=ascii
)
def test_unusual_prefix_saves_inside_the_output_folder_or_gives_an_error(cli, prompt, tmp_path, prefix):
    prompt.clear()
    prompt["1"] = {"class_type": "EmptyImage", "inputs": {"width": 8, "height": 8, "batch_size": 1, "color": 0}}
    prompt["2"] = {"class_type": "SaveImage", "inputs": {"images": ["1", 0], "filename_prefix": prefix}}
    done = cli("run", "workflow.json")
    saved = list(tmp_path.glob("output/**/*.png"))
    assert (done.status, len(saved)) == ((1, 0) if "error: node 2 (SaveImage)" in done.err else (0, 1))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_a_picture_that_is_all_nan_is_a_failure(cli, comfyui, prompt, tmp_path):
    class Overflow:
        RETURN_TYPES, FUNCTION = ("IMAGE",), "make"
        INPUT_TYPES = classmethod(lambda cls: {"required": {}})

        def make(self):
            import torch

            return (torch.stack([torch.zeros(8, 8, 3), torch.full((8, 8, 3), torch.nan)]),)

    comfyui.add_nodes({"Overflow": Overflow})
    prompt["decode"] = {"class_type": "Overflow", "inputs": {}}
    done = cli("run", "workflow.json", "--json")
    assert (done.status, done.json["node"]) == (1, "decode") and "all NaN" in done.err
    assert not (tmp_path / "output").exists()


def with_lora(prompt, name):
    inputs = {"model": ["checkpoint", 0], "lora_name": name, "strength_model": 1.0}
    prompt["lora"] = {"class_type": "LoraLoaderModelOnly", "inputs": inputs}
    prompt["sampler"]["inputs"]["model"] = ["lora", 0]


def test_loras_and_upscalers_get_stand_ins_that_take_effect(cli, prompt, caplog):
    with_lora(prompt, "style.safetensors")
    prompt["model"] = {"class_type": "UpscaleModelLoader", "inputs": {"model_name": "RealESRGAN_x2.pth"}}
    inputs = {"upscale_model": ["model", 0], "image": ["decode", 0]}
    prompt["up"] = {"class_type": "ImageUpscaleWithModel", "inputs": inputs}
    prompt["save"]["inputs"]["images"] = ["up", 0]

    runs = [cli("run", "workflow.json", "--json", "--stand-ins=tiny", f"--set=lora.strength_model={n}") for n in (0, 1)]

    plain, patched = (Image.open(done.json["files"][0]) for done in runs)
    assert patched.size == (128, 128) and patched.tobytes() != plain.tobytes()
    assert "not loaded" not in caplog.text and "no effect" not in caplog.text


def test_warning_names_a_file_that_is_not_a_lora(cli, comfyui, prompt, caplog):
    path = shutil.copy(comfyui.stand_in("tiny_upscaler_x2.safetensors"), comfyui.models / "loras" / "x.safetensors")
    with_lora(prompt, path.name)
    cli("run", "workflow.json")
    path.unlink()
    assert "The file x.safetensors of node lora has no effect" in caplog.text


def test_image_embeds_the_workflow_that_produced_it_and_can_be_rerun(cli, comfyui, tmp_path):
    document, source = json.loads(run.OUR_WORKFLOW.read_text("utf-8")), "page.json"
    for node in document["nodes"]:
        node["mode"] = 4 if node["type"] in comfyui.our_nodes else 0  # Bypassed, so that nothing is built.
    (tmp_path / source).write_text(json.dumps(document))
    for seed in (11, 12):
        done = cli("run", source, "--json", "--stand-ins=tiny", f"--set=KSampler.seed={seed}", *SMALL)
        (source,) = done.json["files"]
        workflow, ran = (json.loads(Image.open(source).info[key]) for key in ("workflow", "prompt"))
        found = {node["class_type"]: node["inputs"] for node in comfyui.prompt(workflow).values()}
        assert found["KSampler"]["seed"] == seed and "nodes" in workflow
        assert found == {node["class_type"]: node["inputs"] for node in ran.values()}


def test_pictures_in_comfyuis_own_output_folder_are_not_moved(cli, comfyui, monkeypatch, tmp_path):
    monkeypatch.setattr(run, "Headless", lambda *args, **kwargs: (comfyui.outputs / "old.png").touch() or comfyui)
    done = cli("run", "workflow.json")
    assert done.status == 1 and "--output-directory" in done.err and not (tmp_path / "output").exists()
    (comfyui.outputs / "old.png").unlink()


def test_the_doctor_checks_every_engine_that_can_run(cli):
    import torch

    done = cli("doctor", "--json")

    usable = {"oneflow": importlib.util.find_spec("oneflow") is not None, "cuda": torch.cuda.is_available()}
    if usable["cuda"]:
        del usable["oneflow"]  # That depends on its build.
    assert done.status == 0 and done.json["torch"] == torch.__version__
    assert not usable["cuda"] or (done.json["kernels"]["calls"] and not done.json["kernels"]["faults"])
    for name, can_run in usable.items():
        assert done.json["engines"][name]["state"] == ("works" if can_run else "unavailable")
    assert done.json["auto"] == next((k for k, v in done.json["engines"].items() if v["state"] == "works"), "stock")


def test_the_doctor_says_why_the_kernels_cannot_load(cli, monkeypatch):
    from onediff_comfy.deploy.backends import ENGINES
    from onediff_comfy.graph.fallback import Fallback

    def require(device):
        raise Fallback("the driver is too old", "update it")

    monkeypatch.setattr(ENGINES["oneflow"], "why_unavailable", lambda device, dtype: "it is slow to build")
    monkeypatch.setattr(ENGINES["cuda"], "why_unavailable", lambda device, dtype: None)
    monkeypatch.setattr(ENGINES["cuda"], "require", require)
    done = cli("doctor", "--json")
    assert done.status == 0 and done.json["auto"] == "stock"
    assert done.json["engines"]["cuda"] == {"state": "unavailable", "detail": "the driver is too old (update it)"}


def test_the_doctor_fails_an_engine_that_does_not_work(cli, monkeypatch):
    from onediff_comfy.deploy.backends import ENGINES
    from onediff_comfy.engines.base import Engine
    from onediff_comfy.graph.fallback import Fallback

    class Faulty(Engine):
        name = "faulty"

        def why_unavailable(self, device, dtype):
            return None

        def compile(self, graph):
            raise Fallback("its kernels are missing")

    monkeypatch.setitem(ENGINES, "faulty", Faulty())
    done = cli("doctor")
    assert done.status == 1 and "Engine faulty: broken" in done.out and "its kernels are missing" in done.out
