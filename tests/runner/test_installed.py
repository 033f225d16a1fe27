"""Tests the pack as users install it, each time in a subprocess."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pathspec
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

from onediff_comfy.runner.locate import PACK, find_comfyui
from support.absent import NOT_IN_COMFYUI, without

SOURCE = ["deploy", "engines", "graph", "host", "nodes", "register_comfy", "runner", "web", "workflows"]
PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
SMALL = [f"--set={value}" for value in ("KSampler.steps=1", "EmptyLatentImage.width=64", "EmptyLatentImage.height=64")]


def call(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_pack(target):
    shutil.copytree(PACK, target, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "output", "*.egg-info"))
    return target


def copy_comfyui(target):
    source = find_comfyui()
    theirs = ("models", "custom_nodes", "output", "user", "temp", ".git", "venv", ".venv", "extra_model_paths.yaml")
    shutil.copytree(source, target, ignore=lambda at, _: theirs if Path(at) == source else (), dirs_exist_ok=True)
    return target


def files(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path.as_posix() for path in paths if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(*PIP, "wheel", *OFFLINE, copy_pack(folder / "clone"), cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel):
    call(*PIP, "install", *OFFLINE, "--target", "site", wheel, cwd=wheel.parent)
    return wheel.parent / "site"


def test_the_wheel_holds_the_whole_pack_in_one_package(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    source = {f"{folder}/{name}" for folder in SOURCE for name in files(wheel.parent / "clone" / folder)}
    assert names == {f"onediff_comfy/{name}" for name in {"__init__.py", "__main__.py", *source}}


def test_a_git_url_installs_what_the_wheel_does(site, tmp_path):
    clone = copy_pack(tmp_path / "clone")
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
        call("git", *command, cwd=clone)
    call(*PIP, "install", *OFFLINE, "--target", "site", f"git+{clone.as_uri()}", cwd=tmp_path)
    assert files(tmp_path / "site") == files(site)


def test_the_installed_command_runs_our_workflow(site, tmp_path):
    out = call(
        site / "bin" / "onediff-comfy", "run", "--json", "--stand-ins=tiny", *SMALL, cwd=tmp_path, PYTHONPATH=site
    )
    (picture,) = map(Path, json.loads(out)["files"])
    assert picture.parent == tmp_path / "output" and Image.open(picture).size == (64, 64)


def test_a_node_that_fails_gives_one_message_and_no_traceback(prompt, tmp_path):
    prompt["controlnet"]["inputs"]["control_net_name"] = "tiny_sd15_controlnet.safetensors"
    prompt["picture"] = {"class_type": "EmptyImage", "inputs": {"width": 8, "height": 8, "batch_size": 1, "color": 0}}
    (tmp_path / "workflow.json").write_text(json.dumps(prompt))

    done = subprocess.run([sys.executable, PACK, "run", "workflow.json"], cwd=tmp_path, capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith(
        "error: node controlnet (ControlNetLoader): the ControlNet tiny_sd15"
    )


def test_clone_in_custom_nodes_uses_that_comfyui_and_does_not_modify_it(tmp_path):
    host = copy_comfyui(tmp_path / "Comfy UI")
    pack = copy_pack(host / "custom_nodes" / "any-name.1")
    for name in ("onediff_comfy_nodes", "onediff_comfy_nodes.disabled"):
        (host / "custom_nodes" / name).mkdir()
        (host / "custom_nodes" / name / "__init__.py").write_text("NODES = ['OneDiffCheckpointLoaderSimple']")
    before = files(host)

    theirs = {"COMFYUI_DIR": "", "PYTHONPATH": without(tmp_path, *NOT_IN_COMFYUI)}
    ran = json.loads(call(sys.executable, pack, "run", "--json", *SMALL, cwd=tmp_path, **theirs))
    checked = json.loads(call(sys.executable, pack, "doctor", "--json", cwd=tmp_path, **theirs))

    assert ran["stand_ins"] == "tiny" and files(host) == before
    assert all(report["in_graphs"] for report in ran["reports"]) or checked["auto"] == "stock"
    assert checked["comfyui"].endswith(str(host))
    assert [warning.partition(" is ")[0] for warning in checked["warnings"] if "old onediff pack" in warning] == [
        str(host / "custom_nodes" / "onediff_comfy_nodes")
    ]


@pytest.fixture
def registry_package(tmp_path):
    """Returns the files that `comfy node publish` packs, in the `custom_nodes` of a folder with no ComfyUI yet."""
    pack = copy_pack(tmp_path / "Comfy UI" / "custom_nodes" / "onediff-comfy")
    ignored = pathspec.GitIgnoreSpec.from_lines((PACK / ".comfyignore").read_text().splitlines())
    for name in ignored.match_files(files(pack)):
        (pack / name).unlink()
    return pack


def test_the_registrys_package_neither_runs_pip_nor_unpickles(registry_package):
    forbidden = re.compile(
        r"""["']pip3?["']|\b(import|from) (pip|ensurepip|\w*pickle|dill|marshal|shelve|joblib|multiprocessing)\b"""
        r"|torch\.load\b|allow_pickle"
    )
    sources = {name: (registry_package / name).read_text() for name in files(registry_package) if name.endswith(".py")}
    assert forbidden.search((PACK / "runner/pinned.py").read_text())
    assert [name for name, text in sources.items() if forbidden.search(text)] == []
    starts_processes = {name for name, text in sources.items() if re.search(r"\bsubprocess\b|\bos\.system", text)}
    assert starts_processes == {"engines/oneflow/support.py", "runner/cli/bench.py", "runner/locate.py"}


def test_doctor_and_bench_work_from_the_registrys_package(registry_package, tmp_path):
    host = copy_comfyui(registry_package.parents[1])
    theirs = {"COMFYUI_DIR": "", "PYTHONPATH": without(tmp_path, *NOT_IN_COMFYUI, "oneflow", "pip")}
    command = [sys.executable, "-s", registry_package]

    checked = json.loads(call(*command, "doctor", "--json", cwd=tmp_path, **theirs))
    timed = json.loads(call(*command, "bench", "--json", "--stand-ins=tiny", cwd=tmp_path, **theirs))

    assert checked["comfyui"].endswith(str(host))
    assert timed["agrees"] and len(timed["queues"]) == 4 and min(timed["step_ms"].values()) > 0


@pytest.mark.parametrize("command", ["doctor", "bench"])
def test_the_registrys_package_asks_for_a_comfyui_where_it_finds_none(registry_package, command):
    environment = os.environ | {"COMFYUI_DIR": ""}
    done = subprocess.run([sys.executable, registry_package, command], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and re.fullmatch(
        r"error: .* is not inside a ComfyUI folder.*--comfyui.*\n", done.stderr
    )


def test_a_python_that_is_not_comfyuis_gets_one_message():
    done = subprocess.run([sys.executable, "-E", "-S", PACK, "doctor"], capture_output=True, text=True)
    assert done.returncode == 1 and re.fullmatch(r"error: .* has no \w+\. Use ComfyUI's own Python.*\n", done.stderr)


def test_another_pack_can_test_itself_as_the_manual_says(site, tmp_path):
    examples = re.findall(r"```python\n# (\S+)\n(.*?)```", (PACK / "docs" / "runner.md").read_text(), re.DOTALL)
    pack = tmp_path / "my-pack"
    (pack / "tests").mkdir(parents=True)
    for name, code in examples:
        (pack / name).write_text(code)
    (pack / "__init__.py").write_text("from .nodes import NODE_CLASS_MAPPINGS")
    (pack / "nodes.py").write_text("import nodes\nNODE_CLASS_MAPPINGS = {'Mine': type('Mine', (nodes.VAEDecode,), {})}")
    (pack / "tests" / "workflow.json").write_text(
        json.dumps(
            {
                "1": {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": "tiny_sdxl.safetensors"}},
                "2": {"class_type": "EmptyLatentImage", "inputs": {"width": 64, "height": 64, "batch_size": 1}},
                "3": {"class_type": "Mine", "inputs": {"samples": ["2", 0], "vae": ["1", 2]}},
                "4": {"class_type": "SaveImage", "inputs": {"images": ["3", 0], "filename_prefix": "mine"}},
            }
        )
    )
    assert "1 passed" in call(sys.executable, "-m", "pytest", "--confcutdir=tests", "tests", cwd=pack, PYTHONPATH=site)


def test_importing_the_runner_does_not_import_torch(site, tmp_path):
    code = "import sys, onediff_comfy.runner.cli, onediff_comfy.runner.pytest_plugin; print('torch' in sys.modules)"
    assert call(sys.executable, "-c", code, cwd=tmp_path, PYTHONPATH=site) == "False\n"


def test_the_wheel_and_the_lock_agree(site):
    metadata = next(site.glob("*.dist-info/METADATA")).read_text()
    declared = [Requirement(line) for line in re.findall(r"^Requires-Dist: (.*)", metadata, re.MULTILINE)]
    locked = re.findall(r"^(\S+)==(\S+)", (PACK / "requirements-lock.txt").read_text(), re.MULTILINE)
    for wanted in declared:
        assert any(name == canonicalize_name(wanted.name) and version in wanted.specifier for name, version in locked)

    assert "onediff" in [wanted.name for wanted in declared if not wanted.marker]


def test_requirements_txt_installs_no_package():
    assert all(line.startswith("#") for line in (PACK / "requirements.txt").read_text().splitlines())
