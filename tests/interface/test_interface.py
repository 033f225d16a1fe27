"""Pins what docs/interface.md lists. tests/nodes/test_catalogue.py pins the node ids and their inputs."""

import inspect
import json
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

from onediff_comfy.deploy.report import Report
from onediff_comfy.runner.cli import main
from onediff_comfy.runner.locate import PACK
from onediff_comfy.runner.result import Result

PAGE = (PACK / "docs/interface.md").read_text()

FUNCTIONS = {
    "deploy_pipeline": "pipeline engine",
    "deploy.diffusers.take_reports": "pipeline",
    "register_comfy.register_op": "functions",
    "register_comfy.register_patch": "name function file reads exports prepare",
    "register_comfy.register_pure": "functions",
    "graph.trace.trace": "function tensors",
    "runner.headless.Headless": "comfyui flags",
    "runner.headless.Headless.run": "self workflow resample",
    "runner.headless.Headless.prompt": "self workflow",
    "runner.headless.Headless.load_pack": "self path",
    "runner.headless.Headless.add_nodes": "self classes",
    "runner.headless.Headless.stand_in": "self name",
    "runner.headless.Headless.free_memory": "self",
    "runner.headless.Headless.object_info": "self",
    "runner.result.Result.output": "self node_id index",
}
FLAGS = {
    "run": "--comfyui --json --verbose --output --accelerate --engine --stand-ins --compare --set --pack",
    "doctor": "--comfyui --json --verbose",
    "bench": "--comfyui --json --verbose --checkpoint --stand-ins",
}
REPORT_KEYS = "model engine blocks in_graphs recordings replays joined converted opaque notes fallbacks"
REPORT_KEYS += " work_in_graphs build_seconds"
RESULT_FIELDS = "latents samples images reports statuses seconds node_seconds step_seconds"


def assert_listed(names):
    assert [name for name in names if not re.search(rf"[`.]{name}\b", PAGE)] == []


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_its_parameters_in_their_order(name):
    wanted = FUNCTIONS[name].split()
    assert list(inspect.signature(resolve_name(f"onediff_comfy.{name}")).parameters)[: len(wanted)] == wanted
    assert_listed([name.rpartition(".")[2]])


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_takes_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(FLAGS[command].split()) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert_listed(FLAGS[command].split())


def test_the_install_page_has_the_portable_form_of_each_command_and_variable():
    page = (PACK / "docs/install.md").read_text()
    variables = set(re.findall(r"`((?:ONEDIFF_COMFY|COMFYUI)_[A-Z_]+)`", PAGE))
    assert set(re.findall(r"python_embeded\\python\.exe -s \S+ (\w+)", page)) == FLAGS.keys()
    assert variables - set(re.findall(r'`set "(\w+)=', page)) == {"ONEDIFF_COMFY_ONEFLOW_BUDGET_GB"}  # Linux only.


def test_a_report_and_a_result_have_their_keys():
    report = Report("UNet", "cuda")
    assert set(REPORT_KEYS.split()) <= report.as_dict().keys() & set(dir(report))
    assert set(RESULT_FIELDS.split()) <= {*dir(Result), *Result.__dataclass_fields__}
    assert_listed([*REPORT_KEYS.split(), *RESULT_FIELDS.split()])


def test_the_backends_are_registered():
    from onediff.infer_compiler.backends import registry

    resolve_name("onediff_comfy.deploy.backends")
    names = {"onediff_comfy", "onediff_comfy_cuda", "onediff_comfy_oneflow"}
    assert names <= registry._BACKENDS.keys()
    assert_listed(names)


@pytest.mark.parametrize("saved", sorted(Path(__file__).with_name("version_1").glob("*.ui.json")), ids=lambda p: p.name)
def test_version_1_workflow_keeps_every_widget_value(comfyui, saved):
    """Each `.inputs.json` holds the inputs that its workflow gave our nodes when it was saved."""
    wanted = json.loads(saved.with_name(saved.name.replace(".ui.", ".inputs.")).read_text())
    prompt = comfyui.prompt(saved)
    assert wanted and wanted.keys() == {key for key, node in prompt.items() if node["class_type"] in comfyui.our_nodes}
    for key, node in wanted.items():
        assert prompt[key]["class_type"] == node["class_type"]
        assert node["inputs"].items() <= prompt[key]["inputs"].items()
