"""Checks the runner's flags against ComfyUI's real parser, extended with the flags of later versions."""

import json
import os
import subprocess
import sys

import pytest

from onediff_comfy.runner import boot
from onediff_comfy.runner.locate import find_comfyui

PARSED = "import json, comfy.options; comfy.options.enable_args_parsing(); from comfy.cli_args import args"
PARSED += "; print(json.dumps([name for name, value in vars(args).items() if value is True]))"


@pytest.mark.parametrize(
    "declared, passed",
    [
        ("api-nodes", "api_nodes"),
        ("api-nodes partner-nodes", "partner_nodes"),
        ("api-nodes partner-nodes assets", "partner_nodes assets"),
        ("partner-nodes assets", "partner_nodes assets"),
    ],
)
def test_each_version_gets_the_newest_flags_that_it_accepts(tmp_path, declared, passed):
    source, package = find_comfyui() / "comfy", tmp_path / "comfy"
    versioned = {f"disable-{name}" for name in ("api-nodes", "partner-nodes", "assets")}
    lines = (source / "cli_args.py").read_text().splitlines()
    at = next(number for number, line in enumerate(lines) if '"--disable-api-nodes"' in line)
    lines[at] = "\n".join(f'parser.add_argument("--disable-{name}", action="store_true")' for name in declared.split())
    package.mkdir()
    (package / "cli_args.py").write_text("\n".join(lines))
    (package / "options.py").write_text((source / "options.py").read_text())

    command = [sys.executable, "-c", PARSED, *boot._headless_flags(tmp_path, tmp_path)]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": ""}, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    switched_off = {name for name in json.loads(done.stdout) if name.replace("_", "-") in versioned}
    assert switched_off == {f"disable_{name}" for name in passed.split()}
