"""Creates a virtual environment with the pinned dependencies, and prints the path of its Python.

The arguments are the Python versions to accept, in order of preference. Any Python from 3.7 on can run this file.
"""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LOCK = ROOT / "requirements-lock.txt"
ONEFLOW_PYTHON = "3.10"
VERSIONS = [ONEFLOW_PYTHON, "3.12", "3.13", "3.11"]


def output_of(*command: str) -> str:
    """Returns a command's stdout, or "" if the command is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def candidates(version: str) -> Iterator[str]:
    yield sys.executable
    yield f"python{version}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    yield from map(str, sorted(pyenv.glob(f"versions/{version}.*/bin/python"), reverse=True))
    yield output_of("uv", "python", "find", "--system", "--no-project", version)


def find_python(versions: list[str]) -> tuple[str, str]:
    for version in versions:
        for python in candidates(version):
            if output_of(python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])") == version:
                return version, python
    sys.exit(f"error: no Python {' or '.join(versions)} was found on PATH, in pyenv or through uv")


def step(failure: str, *command: str) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"error: {failure}")


def main(versions: list[str]) -> None:
    version, base = find_python(versions)
    if version != ONEFLOW_PYTHON:
        print(f"Using Python {version}. OneFlow is left out: it needs Python {ONEFLOW_PYTHON}.", file=sys.stderr)
    folder = ROOT / f".venv-{version}"
    python, installed = folder / "bin" / "python", folder / LOCK.name
    # The lock file is copied last, so that an interrupted set-up is resumed.
    if not (python.exists() and installed.exists() and installed.read_bytes() == LOCK.read_bytes()):
        print(f"Setting up {folder}. The first time, this downloads about 4 GB.", file=sys.stderr)
        step(f"cannot make {folder}; on Debian and Ubuntu, install python3-venv", base, "-m", "venv", str(folder))
        uv = ["uv", "pip", "install", "--python", str(python)]
        install = uv if output_of("uv", "--version") else [str(python), "-m", "pip", "install", "--no-compile"]
        step(f"cannot install {LOCK.name}; the cause is above", *install, "--no-deps", "-r", str(LOCK))
        installed.write_bytes(LOCK.read_bytes())
    print(python)


if __name__ == "__main__":
    main(sys.argv[1:] or VERSIONS)
