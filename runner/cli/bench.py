"""`onediff-comfy bench`: times stock against our nodes.

Each side runs in its own process, one after the other, so that they share neither warm libraries nor the GPU. Ours runs
first, so that any cold-start cost counts against us.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from ..bench import exchange, table
from ..bench.side import Side, measure
from ..errors import RunnerError
from ..headless import Headless
from ..locate import PACK, find_comfyui
from .output import CommandOutput


def bench(options: argparse.Namespace) -> CommandOutput:
    if options.side:
        return _run_side(options, *options.side)
    named = f"{options.stand_ins}_sdxl.safetensors" if options.stand_ins else options.checkpoint
    ours = _in_own_process(options, "ours", named)
    data = table.summary(_in_own_process(options, "stock", ours.checkpoint), ours)
    return CommandOutput(list(table.markdown(data)), data, data["agrees"])


def _in_own_process(options: argparse.Namespace, side_name: str, checkpoint: str | None) -> Side:
    python = [sys.executable, *["-s"] * sys.flags.no_user_site]  # Portable ComfyUI is started with -s.
    flags = [f"--comfyui={find_comfyui(options.comfyui)}", *["--verbose"] * options.verbose]
    flags += [f"--checkpoint={checkpoint}"] if checkpoint else []
    with tempfile.TemporaryDirectory(prefix="onediff-comfy-") as folder:
        command = [*python, str(PACK), "bench", *flags, "--side", side_name, folder]
        done = subprocess.run(command, stdout=subprocess.DEVNULL)
        side = exchange.load(Path(folder))
    if side is None:
        nodes = "with" if side_name == "ours" else "without"
        raise RunnerError(f"ComfyUI {nodes} this pack's nodes ended with status {done.returncode}; see above")
    return side


def _run_side(options: argparse.Namespace, side_name: str, folder: str) -> CommandOutput:
    result: Side | RunnerError
    try:
        result = measure(Headless(options.comfyui, isolated=False), options.checkpoint, ours=side_name == "ours")
    except RunnerError as error:
        result = error
    exchange.save(result, Path(folder))
    return CommandOutput()
